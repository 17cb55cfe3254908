//! Inputs of `moe_route`, `moe_align` and `fused_moe`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use kernproof_reference::ops::moe::fused::{self, Quant};
use kernproof_reference::{DType, element_count};

use super::Scene;
use crate::settings::{Design, Routing};

const MAX_CHOICES: usize = 1 << 26;

pub fn route(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, experts) = (scene.settings, scene.settings.required("num_experts")?);
    let mut names = vec![scene.generate(
        "logits",
        settings.dtype,
        &[scene.tokens()?, experts],
        |random, token, row| {
            random.fill(2.0 * settings.spread, row);
            let somewhere = random.named("place").below(0, experts);
            match (settings.design, token % 8) {
                (Design::Tied, _) => row.iter_mut().for_each(|x| *x = x.round()),
                (Design::Edges, 0) => row[somewhere] = f64::NAN,
                (Design::Edges, 1) => row[somewhere] = f64::INFINITY,
                (Design::Edges, 2) => row.fill(f64::NEG_INFINITY),
                (Design::Edges, 3) => row[..somewhere].fill(f64::NEG_INFINITY),
                // exp overflows unless the maximum is subtracted, and a sigmoid is exactly 1.
                (Design::Edges, 4) => row.iter_mut().for_each(|x| *x += 100.0),
                (Design::Edges, 5) => row.iter_mut().for_each(|x| *x -= 40.0),
                (Design::Edges, 6) => row.fill(0.0),
                (Design::Edges, _) => row[experts - 1] = 9.0,
                _ => {}
            }
        },
    )?];
    if settings.bias {
        names.push(scene.generate("bias", DType::F32, &[experts], |random, _, row| {
            random.fill(0.2, row);
            if settings.design == Design::Negative {
                row.iter_mut().for_each(|bias| *bias -= 2.0);
            }
        })?);
    }
    Ok(names)
}

pub fn align(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let experts = scene.settings.required("num_experts")?;
    scene.choices(experts)?;
    if !scene.settings.expert_map {
        return Ok(vec!["topk_ids"]);
    }
    // This rank has half of the experts, in another order.
    let mut map =
        Vec::from_iter((0..experts).map(|at| if at % 2 == 0 { (at / 2) as f64 } else { -1.0 }));
    scene.random.named("expert_map").shuffle(&mut map);
    Ok(vec!["topk_ids", scene.indices("expert_map", &[experts], &map)?])
}

pub fn fused(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, tokens) = (scene.settings, scene.tokens()?);
    let fused::Settings { quant, block_shape, .. } = settings.of("fused_moe")?;
    let (experts, hidden, width) =
        (settings.required("num_experts")?, settings.in_features, settings.out_features);
    let (used, block) = (scene.choices(experts)?, (quant != Quant::None).then_some(block_shape));
    let weights_shape = [tokens, settings.required("top_k")?];
    let mut names = vec![
        "topk_ids",
        scene.generate("topk_weights", DType::F32, &weights_shape, |random, _, row| {
            row.iter_mut().enumerate().for_each(|(at, weight)| *weight = 0.1 + random.uniform(at))
        })?,
        scene.generate("x", settings.dtype, &[tokens, hidden], |random, _, row| {
            random.fill(settings.spread, row);
            if settings.design == Design::Spikes {
                // One term in each group: its code is exact, and so is the first product.
                for (number, group) in row.chunks_mut(block_shape[1].max(1)).enumerate() {
                    let (kept, gain) = (
                        random.named("spike").below(number, group.len()),
                        (group.len() as f64).sqrt(),
                    );
                    group
                        .iter_mut()
                        .enumerate()
                        .for_each(|(at, x)| *x = if at == kept { *x * gain } else { 0.0 });
                }
            }
        })?,
    ];
    names.extend(scene.weights(
        ["w1", "w1_scale"],
        &[experts, 2 * width, hidden],
        block,
        Some(&used),
    )?);
    names.extend(scene.weights(
        ["w2", "w2_scale"],
        &[experts, hidden, width],
        block,
        Some(&used),
    )?);
    if settings.bias {
        names.push(scene.noise("w1_bias", &[experts, 2 * width], settings.spread)?);
        names.push(scene.noise("w2_bias", &[experts, hidden], settings.spread)?);
    }
    Ok(names)
}

impl Scene<'_> {
    /// Draws `topk_ids`, unless an earlier step chooses them. Returns the experts that may be in use.
    fn choices(&mut self, experts: usize) -> Result<Vec<usize>> {
        if self.tensors.contains_key("topk_ids") {
            return Ok((0..experts).collect());
        }
        let (shape @ [tokens, top_k], routing) =
            ([self.tokens()?, self.settings.required("top_k")?], self.settings.routing);
        ensure!(top_k <= experts, "`top_k` is {top_k}, past `num_experts` {experts}");
        ensure!(
            element_count(&shape)? <= MAX_CHOICES,
            "{tokens} tokens times `top_k` are past the limit of {MAX_CHOICES}"
        );
        let (random, mut order, mut ids) =
            (self.random.named("topk_ids"), Vec::from_iter(0..experts), Vec::new());
        for token in 0..tokens {
            let random = random.at(token);
            for choice in 0..top_k {
                order.swap(choice, choice + random.below(choice, experts - choice));
                ids.push(match routing {
                    Routing::Same => (experts - 1 - choice) as f64,
                    Routing::Dropped
                        if token % 5 == 3 || random.named("dropped").below(choice, 4) == 0 =>
                    {
                        -1.0
                    }
                    Routing::Ends if token >= 8 && token + 8 < tokens => -1.0,
                    _ => order[choice] as f64,
                });
            }
        }
        self.indices("topk_ids", &shape, &ids)?;
        Ok(BTreeSet::from_iter(ids.iter().filter(|id| **id >= 0.0).map(|id| *id as usize))
            .into_iter()
            .collect())
    }
}
