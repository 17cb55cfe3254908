//! The least arithmetic and memory traffic that a call needs, whichever kernel serves it.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use kernproof_reference::call::Call;
use kernproof_reference::ops::{attention, sparse};
use kernproof_reference::{Memory, View};

use crate::Case;

#[derive(Clone, Debug)]
pub struct Work {
    /// Two for each term of a matrix product. Masked terms do not count.
    pub flop: f64,
    /// Both operands of the products are FP8.
    pub is_fp8: bool,
    /// For each input and required output, the bytes that the call uses. Each counts once.
    pub bytes: BTreeMap<String, f64>,
}

impl Work {
    pub fn of(case: &Case, call: &Call, memory: &Memory) -> Result<Self> {
        let (settings, lengths) = (&case.settings, case.settings.lengths());
        let outputs = call.describe_outputs(memory)?;
        let outputs = outputs.iter().filter(|output| !output.optional);
        let written = outputs.map(|output| Ok((output.name, call.output(output.name)?)));
        let written = written.collect::<Result<Vec<_>>>()?;
        let read = call.inputs.iter().map(|(name, view)| (name.as_str(), view));
        let sizes = read.chain(written).map(|(name, view)| (name.to_owned(), size(view)));
        let mut work = Self { flop: 0.0, is_fp8: false, bytes: sizes.collect() };

        let is_fp8 = |name: &str| call.inputs[name].dtype.is_fp8();
        let keys = lengths.iter().map(|lengths| lengths.k as f64).sum::<f64>();
        let per_pair =
            (2 * settings.q_heads * (settings.head_size + settings.v_head_size())) as f64;
        match call.op.as_str() {
            "attention" => {
                let problem = attention::Problem::bind(&call.params, &call.inputs(memory)?)?;
                (work.flop, work.is_fp8) = (per_pair * problem.visible_pairs(), is_fp8("q"));
                if let Some(pages) = problem.pages {
                    work.keep(&["k_cache", "v_cache"], keys / (pages.count * pages.size) as f64);
                }
            }
            "turboquant_attention" => {
                let slot = settings.turboquant()?.0.bytes();
                work.flop = per_pair * values(call, memory, "seq_lens")?.iter().sum::<f64>();
                work.bytes.insert("cache".into(), keys * (settings.kv_heads * slot) as f64);
            }
            "sparse_attention" if !call.inputs.contains_key("extra_kv") => {
                let [page, _] = settings.of::<sparse::attention::Settings>(&call.op)?.pages()?;
                let slots = call.inputs["kv"].shape[0] * page.map_or(1, |page| page.size);
                let (entries, distinct) = named(&values(call, memory, "indices")?, slots);
                (work.flop, work.is_fp8) = (per_pair * entries, is_fp8("q"));
                work.keep(&["kv"], distinct / slots as f64);
            }
            "indexer_logits" => {
                let seen =
                    lengths.iter().flat_map(|l| (0..l.q).map(|back| l.k.saturating_sub(back)));
                let pairs = seen.sum::<usize>() as f64;
                work.flop = pairs * (2 * settings.index_heads * settings.index_head_size) as f64;
                work.is_fp8 = is_fp8("q");
            }
            "topk" => {}
            "fp8_block_gemm" => {
                work.flop = 2.0 * (call.inputs["a"].count() * settings.out_features) as f64;
                work.is_fp8 = is_fp8("a");
            }
            "fused_moe" => {
                let experts = call.inputs["w1"].shape[0];
                let (choices, used) = named(&values(call, memory, "topk_ids")?, experts);
                // The gate, the up projection and the down projection.
                work.flop = choices * (6 * settings.in_features * settings.out_features) as f64;
                work.is_fp8 = call.params["quant"] == "fp8_w8a8";
                work.keep(&["w1", "w1_scale", "w2", "w2_scale"], used / experts as f64);
            }
            _ => bail!("the work of {} is not known", case.id),
        }
        Ok(work)
    }

    pub fn total_bytes(&self) -> f64 {
        self.bytes.values().sum()
    }

    fn keep(&mut self, names: &[&str], share: f64) {
        let partly_used = self.bytes.iter_mut().filter(|(name, _)| names.contains(&name.as_str()));
        partly_used.for_each(|(_, bytes)| *bytes = (*bytes * share).round());
    }
}

fn size(view: &View) -> f64 {
    (view.count() * view.dtype.size()) as f64
}

fn values(call: &Call, memory: &Memory, name: &str) -> Result<Vec<f64>> {
    Ok(memory.tensor(&call.inputs[name])?.to_vec())
}

/// How many of the indices lie below `limit`, and how many different ones.
fn named(indices: &[f64], limit: usize) -> (f64, f64) {
    let (mut is_named, mut live) = (vec![false; limit], 0.0);
    for index in indices.iter().filter(|index| (0.0..limit as f64).contains(index)) {
        (is_named[*index as usize], live) = (true, live + 1.0);
    }
    (live, is_named.iter().filter(|is_named| **is_named).count() as f64)
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;
    use crate::Catalog;

    #[rstest]
    // 1 + 2 + 3 + 3 + 3 pairs, and 5 keys in a pool of 48 slots.
    #[case("attention/4q2kv-d8/prefill-5/bf16/left2/paged16/normal", 12 * 4 * 32, "k_cache", 160)]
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
        let work = Work::of(&case, &instance.calls[0], &instance.memory).unwrap();
        assert_eq!((work.flop, work.bytes[tensor]), (flop.into(), bytes.into()));
    }
}
