//! The probe of a router: one logit of 2 among logits of 1, whose weight shows how scores are kept.

use super::route::{MoeRoute, Scoring};
use crate::ops::activation::softplus;
use crate::probe::{Rig, is_near};
use crate::{DType, Result};

/// An f32 score is right to about this share.
const F32_NOISE: f64 = 2e-6;

pub(super) fn probe(rig: &mut Rig) -> Result<()> {
    let problem = rig.problem::<MoeRoute>()?;
    let settings = problem.settings;
    if problem.tokens == 0 || problem.hashing.is_some() || settings.num_shared > 0 {
        return Ok(());
    }
    let token = rig.focus(0);
    let mut logits = vec![1.0; problem.experts];
    logits[0] = 2.0;
    rig.write("logits", token, &logits);
    rig.fill("bias", 0.0);
    rig.fill("expert_scale", 1.0);
    let Some(weights) = rig.run("topk_weights", token) else { return Ok(()) };
    let got = weights.iter().fold(0.0, |most, weight| weight.abs().max(most));

    let score = |logit: f64| match settings.scoring {
        Scoring::Softmax => logit.exp() / logits.iter().map(|x| x.exp()).sum::<f64>(),
        Scoring::Sigmoid => 1.0 / (1.0 + (-logit).exp()),
        Scoring::Sqrtsoftplus => softplus(logit).sqrt(),
    };
    let weight_in = |dtype: DType| {
        let [best, other] = [2.0, 1.0].map(|logit| dtype.round(score(logit)));
        let sum = best + (problem.top_k - 1) as f64 * other;
        settings.routed_scale.abs() * best / if settings.renormalize { sum } else { 1.0 }
    };
    rig.control(got, weight_in(DType::F32));
    let shows = |dtype: &DType| {
        is_near(got, weight_in(*dtype), F32_NOISE)
            && !is_near(got, weight_in(DType::F32), 4.0 * F32_NOISE)
    };
    if let Some(dtype) = [DType::F16, DType::BF16].into_iter().find(shows) {
        rig.measured.note("scores", dtype, DType::F32);
    }
    Ok(())
}
