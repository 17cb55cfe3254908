//! Mutants of the operations without tensors. Each changes the call or the answer.

use anyhow::Result;
use kernproof_reference::Params;
use kernproof_reference::call::Call;
use serde_json::{Value, json};

use crate::catalog::{self, How};
use crate::{Kind, Mutant};

pub fn mutants() -> Result<Vec<Mutant>> {
    let fault = |words, answer| Mutant::new(Kind::Reported, words, How::Answer(answer));
    let mut all = vec![
        fault(
            ["select_kernel", "capability", "F37 lets Triton's block FP8 pass below SM 8.9"],
            |call| {
                let mut right = answer(call, json!({}))?;
                if call.params["kind"] == "fp8_block_linear"
                    && call.params["profile"] == "pr"
                    && call.params["sm"].as_u64()? < 89
                {
                    let others = right
                        .get("candidates")
                        .and_then(Value::as_array)
                        .cloned()
                        .unwrap_or_default();
                    let candidates = [vec![json!("triton")], others].concat();
                    right = json!({"selected": "triton", "candidates": candidates, "mode": "w8a8"})
                        .as_object()?
                        .clone();
                }
                Some(right)
            },
        ),
        fault(
            ["select_kernel", "capability", "F38 does not ask who serves head size 512 on SM 10.0"],
            |call| {
                let is_triggered = call.params["sm"] == 100 && call.params["head_size"] == 512;
                answer(call, if is_triggered { json!({"head_size": 128}) } else { json!({}) })
            },
        ),
        fault(
            ["unify_page_sizes", "pages", "F39 refuses pages that do not divide each other"],
            |call| {
                answer(
                    call,
                    if call.params["policy"] == "pad" {
                        json!({"policy": "strict"})
                    } else {
                        json!({})
                    },
                )
            },
        ),
        fault(
            ["unify_page_sizes", "pages", "F44 scales a state's page by its block size"],
            |call| {
                let mut plan = answer(call, json!({}))?;
                let page =
                    plan.get("page_bytes").filter(|_| call.params["policy"] == "pad")?.as_u64()?;
                for (at, layer) in call.params["layers"].as_array()?.iter().enumerate() {
                    let own = plan["input_page_bytes"][at].as_u64()?;
                    if layer["kind"] == "mamba" && page.is_multiple_of(own) {
                        plan["block_sizes"][at] =
                            (plan["block_sizes"][at].as_u64()? * page / own).into();
                        plan["padding_bytes"][at] = 0.into();
                    }
                }
                Some(plan)
            },
        ),
    ];
    let edited = |words, answer| Mutant::new(Kind::Systematic, words, How::Answer(answer));
    all.extend([
        edited(
            ["lower_sparse_config", "index", "reads the top level of a composite config first"],
            |call| {
                let top = call.params["config"].as_object()?;
                let mut flat =
                    top.get("text_config").and_then(Value::as_object).cloned().unwrap_or_default();
                flat.extend(top.clone().into_iter().filter(|(key, _)| key != "text_config"));
                answer(call, json!({"config": flat}))
            },
        ),
        edited(["unify_page_sizes", "rounding", "keeps the page size in 32 bits"], |call| {
            edit(call, "page_bytes", |bytes| u64::from(bytes as u32))
        }),
        edited(["align_hybrid_block_size", "off-by-one", "rounds the block size down"], |call| {
            edit(call, "block_size", |size| size - 16)
        }),
        edited(["plan_kv_cache", "off-by-one", "plans one block too many"], |call| {
            edit(call, "num_blocks", |blocks| blocks + 1)
        }),
        edited(["scratch_plan", "rounding", "keeps the size in 32 bits"], |call| {
            edit(call, "bytes", |bytes| u64::from(bytes as u32))
        }),
    ]);
    for (op, own) in catalog::files()? {
        for name in own.misread.one_more {
            let what = format!("takes `{name}` as one more");
            let one_more = move |call: &mut Call, _: &mut _| {
                call.params
                    .insert(name.clone(), (call.params[&name].as_i64()? + 1).into())
                    .map(drop)
            };
            let how = How::Misread(Box::new(one_more));
            all.push(Mutant::new(Kind::Systematic, [&op, "off-by-one", &what], how));
        }
    }
    Ok(all)
}

/// The right answer to the call with these parameters changed.
fn answer(call: &Call, changes: Value) -> Option<Params> {
    let params = call.params.clone().into_iter().chain(changes.as_object()?.clone()).collect();
    Some(call.operation().ok()?.answer_or_refusal(&params))
}

fn edit(call: &Call, key: &str, change: fn(u64) -> u64) -> Option<Params> {
    let mut right = answer(call, json!({}))?;
    right.insert(key.into(), change(right.get(key)?.as_u64()?).into());
    Some(right)
}
