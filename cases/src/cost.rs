//! What a case costs, estimated from its description alone, so that every machine shards a run alike.

use crate::Case;
use crate::description::Description;
use crate::step::Step;

// Rough microseconds of one core, fitted to the `full` tier on the `cpu` back end.
const PER_STEP: f64 = 2e4;
const PER_ELEMENT: f64 = 0.012;
const PER_PRODUCT: f64 = 7e-4;

/// What the time of a step grows with. Changing a released operation's figures moves cases between
/// shards, so that stored shards can no longer be merged with new ones.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    /// The elements that are generated, sent and checked.
    pub elements: f64,
    /// The multiply-adds.
    pub products: f64,
}

impl Cost {
    /// The cost of a step that does little arithmetic on each element.
    pub fn of_elements(elements: f64) -> Self {
        Self { elements, products: 0.0 }
    }
}

impl Case {
    /// Only the ratios between cases mean anything.
    pub fn cost(&self) -> u64 {
        self.cost_with(PER_STEP)
    }

    /// The part of the cost that grows with the tensors, in about microseconds.
    pub fn work(&self) -> u64 {
        self.cost_with(0.0)
    }

    fn cost_with(&self, per_step: f64) -> u64 {
        let of_step = |step: &Step| {
            // An illegal case costs nothing, since it is refused.
            let Cost { elements, products } = (step.recipe.cost)(step).unwrap_or_default();
            per_step + PER_ELEMENT * elements + PER_PRODUCT * products
        };
        let of_variant = |variant: &Description| {
            let rounds = 1 + variant.common().decode_steps + variant.common().replays;
            variant.steps_unjoined(self.op).iter().map(of_step).sum::<f64>() * rounds as f64
        };
        self.description.variants().unwrap_or_default().iter().map(of_variant).sum::<f64>() as u64
    }
}
