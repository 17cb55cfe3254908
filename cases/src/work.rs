//! The least arithmetic and memory traffic that a call needs, whichever kernel serves it.

use std::collections::BTreeMap;

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::{Memory, View};

#[derive(Clone, Debug)]
pub struct Work {
    /// Two for each term of a matrix product. Masked terms do not count.
    pub flop: f64,
    /// Both operands of the products are FP8.
    pub is_fp8: bool,
    /// For each input and required output, the bytes that the call uses.
    pub bytes: BTreeMap<String, f64>,
}

impl Work {
    pub fn of(call: &Call, memory: &Memory) -> Result<Self> {
        let mut bytes =
            BTreeMap::from_iter(call.inputs.iter().map(|(name, view)| (name.clone(), size(view))));
        for output in call.describe_outputs(memory)? {
            // An output that is written in place is already there as an input.
            if let Some(view) = call.outputs.get(output.name).filter(|_| !output.in_place) {
                *bytes.entry(output.name.to_owned()).or_default() += size(view);
            }
        }
        // A V that is the start of K, as in latent attention, is read with it.
        for [k, v] in [["k", "v"], ["k_cache", "v_cache"]] {
            let start = |name| call.inputs.get(name).map(|view| (view.buffer, view.offset));
            if start(v).is_some() && start(k) == start(v) {
                bytes.insert(v.to_owned(), 0.0);
            }
        }
        let work = call.operation()?.work(&call.params, &call.inputs(memory)?)?;
        for (name, share) in work.partly_used {
            bytes.entry(name.to_owned()).and_modify(|bytes| *bytes = (*bytes * share).round());
        }
        Ok(Self { flop: work.flop, is_fp8: work.is_fp8, bytes })
    }

    pub fn total_bytes(&self) -> f64 {
        self.bytes.values().sum()
    }
}

fn size(view: &View) -> f64 {
    (view.count() * view.dtype.size()) as f64
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;
    use crate::{Catalog, Tier};

    #[rstest]
    // 1 + 2 + 3 + 3 + 3 pairs, and 5 keys in a pool of 48 slots.
    #[case("attention/4q2kv-d8/prefill-5/bf16/left2/paged16/normal", 12 * 4 * 32, "k_cache", 160)]
    #[case("attention/2q1kv-d16latent8/decode-5/bf16/paged16/normal", 5 * 2 * 48, "v_cache", 0)]
    // 2 lists of 3 rows, and 3 bytes for every 2 channels of a slot, plus its scale and zero.
    #[case("turboquant_attention/4q2kv-d8/decode-2x3/bf16/k8v4/normal", 6 * 4 * 32, "cache", 12 * 16)]
    // The rows list 1, 2 and 3 of the same 3 keys.
    #[case("sparse_attention/latent-2h/prefill-3/bf16/normal", 6 * 4 * 1088, "kv", 3 * 1152)]
    #[case("indexer_logits/latent-2h/chunk-2of9/normal", 17 * 4 * 128, "logits", 72)]
    #[case("topk/latent-1h/decode-2x300/paged64/normal", 0, "logits", 2400)]
    #[case("fp8_block_gemm/n16-k32/tokens-3/bf16/w8a8/normal", 2 * 3 * 16 * 32, "y", 96)]
    #[case("fused_moe/e8-top2-h16-n8/tokens-3/bf16/fp8-w8a8/same-experts/normal", 6 * 768, "w1", 512)]
    fn only_what_a_call_uses_counts(
        #[case] id: &str,
        #[case] flop: u32,
        #[case] tensor: &str,
        #[case] bytes: u32,
    ) {
        let case = Catalog::load(&[]).unwrap().case("a test", id).unwrap();
        let instance = case.build(0).unwrap();
        let work = Work::of(&instance.calls[0], &instance.memory).unwrap();
        assert_eq!((work.flop, work.bytes[tensor]), (flop.into(), bytes.into()));
    }

    #[test]
    fn every_operation_names_only_its_own_tensors_in_its_work() {
        let mut cases = Catalog::load(&[]).unwrap().select(&[], Tier::Smoke).unwrap();
        let mut seen = std::collections::HashSet::new();
        cases.retain(|case| seen.insert(case.op));
        for case in cases {
            let instance = case.build(0).unwrap();
            let call = &instance.calls[0];
            let op = call.operation().unwrap();
            let work = op.work(&call.params, &call.inputs(&instance.memory).unwrap()).unwrap();
            let is_own = |(name, _): &(&str, f64)| op.input_names().contains(name);
            assert!(work.flop >= 0.0 && work.partly_used.iter().all(is_own), "{}", case.id);
        }
    }
}
