//! What an operation says about its own cases. `ops` has a recipe for each operation.

use anyhow::Result;
use kernproof_reference::call::Call;
use kernproof_reference::{Memory, Op, Operation, Params};
use serde_json::Value;

use crate::Tag;
use crate::builder::InputBuilder;
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::description::Description;
use crate::footprint::Footprint;
use crate::knobs::{KnobSet, Knobs, PARAMS};
use crate::shrink::Change;
use crate::special::Request;
use crate::step::Step;

/// How the cases of one operation are made. What has a default here, a test asks for where it is needed.
///
/// The type that implements it is the struct of the operation's [`Knobs`]: the keys that it reads,
/// beside the common ones and the operation's parameters.
pub trait Recipe: Knobs {
    type Op: Op;
    /// The designs that `build` has values for.
    const DESIGNS: &'static [Design];
    /// The parameters that take their value from a knob.
    const LINKS: &'static [Link];
    /// The keys that ask for more than the maths when they leave their default, each with its tag.
    /// Common keys and the operation's approximations are tagged without this.
    const TAGS: &'static [(Tag, &'static str)];

    /// Checks the knobs against each other when a suite is loaded. Knobs that are parameters may
    /// have their defaults here.
    fn check(&self, common: &Common) -> Result<()>;

    /// Adds the inputs that earlier steps have not left, and makes the call or calls on them.
    /// A tensor's padding depends on how many were added before it, so the order is part of a case.
    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>>;

    /// Estimates the time that the step takes, for splitting a run into shards.
    fn cost(&self, step: &Step) -> Cost;

    /// Lists the large tensors and the reference's work, so that a case past a limit is refused
    /// before anything is built. It must never say more than `build` really needs.
    fn footprint(&self, step: &Step) -> Result<Footprint>;

    /// Lists the ways to make one of the operation's own sizes smaller, for `shrink`. The batch is
    /// shrunk, and keys are put back to their defaults, without this.
    fn smaller(&self) -> Vec<Change>;

    /// Whether the design `tight` really is tight with this step's other keys. If it is not, the step
    /// is judged like any other, with all that the kernel declares.
    fn can_be_tight(&self, _step: &Step) -> Result<bool> {
        Ok(false)
    }

    /// The keys that take a tag's demand out of this step, where no default does. There are none if
    /// the step does not make the demand.
    fn lift(&self, _tag: Tag, _step: &Step) -> Result<Change> {
        Ok(Change::new())
    }

    /// The rows of an input that only this request uses. Most inputs have the tokens as their first axis.
    fn rows_of_request(
        request: &Request,
        name: &str,
        call: &Call,
        _: &Memory,
    ) -> Result<Vec<usize>> {
        request.rows(&call.inputs[name], 0)
    }
}

/// Makes the steps of a case where a list in `steps` cannot say how they are joined.
pub trait Pipeline: Knobs {
    /// The knob that turns the pipeline on.
    const SWITCH: &'static str;
    /// The operations whose parameters it reads, although no step calls them.
    const READS_PARAMS_OF: &'static [&'static str];

    /// The operations that it calls, each once.
    fn operations(common: &Common) -> Vec<&'static str>;

    /// The steps, each with the keys that it really gets. One stands for several that differ only in
    /// their batch.
    fn steps(&self, description: &Description) -> Result<Vec<Step>>;

    fn build(&self, builder: &mut InputBuilder) -> Result<Vec<Call>>;
}

/// Joins a parameter to a knob.
#[derive(Clone, Copy)]
pub enum Link {
    /// The inputs are built to this size, so a case sets the knob and never the parameter.
    Size { param: &'static str, knob: &'static str },
    /// The knob gives the parameter's value unless the case sets the parameter.
    Default { param: &'static str, knob: &'static str },
}

/// A recipe without its types.
pub struct AnyRecipe {
    pub operation: &'static Operation,
    pub param_defaults: Params,
    pub knobs: KnobSet,
    pub designs: &'static [Design],
    pub links: &'static [Link],
    pub tags: &'static [(Tag, &'static str)],
    pub check: fn(&Step) -> Result<()>,
    pub build: fn(&mut InputBuilder) -> Result<Vec<Call>>,
    pub cost: fn(&Step) -> Result<Cost>,
    pub footprint: fn(&Step) -> Result<Footprint>,
    pub smaller: fn(&Step) -> Result<Vec<Change>>,
    pub can_be_tight: fn(&Step) -> Result<bool>,
    pub lift: fn(Tag, &Step) -> Result<Change>,
    pub rows_of_request: fn(&Request, &str, &Call, &Memory) -> Result<Vec<usize>>,
}

/// A pipeline without its types.
pub struct AnyPipeline {
    pub switch: &'static str,
    pub knobs: KnobSet,
    pub reads_params_of: &'static [&'static str],
    pub operations: fn(&Common) -> Vec<&'static str>,
    pub steps: fn(&KnobSet, &Description) -> Result<Vec<Step>>,
    pub build: fn(&KnobSet, &mut InputBuilder) -> Result<Vec<Call>>,
}

impl AnyRecipe {
    pub fn of<R: Recipe>() -> Self {
        let operation = Operation::named(R::Op::NAME).expect("the operation is registered");
        Self {
            operation,
            param_defaults: operation.defaults(),
            knobs: KnobSet::of::<R>(),
            designs: R::DESIGNS,
            links: R::LINKS,
            tags: R::TAGS,
            check: |step| {
                R::check(&step.recipe.knobs.read_own(step.description.table())?, step.common())
            },
            build: |builder| R::build(&builder.step.knobs()?, builder),
            cost: |step| Ok(R::cost(&step.knobs()?, step)),
            footprint: |step| R::footprint(&step.knobs()?, step),
            smaller: |step| Ok(R::smaller(&step.knobs()?)),
            can_be_tight: |step| R::can_be_tight(&step.knobs()?, step),
            lift: |tag, step| R::lift(&step.knobs()?, tag, step),
            rows_of_request: R::rows_of_request,
        }
    }

    pub fn name(&self) -> &'static str {
        self.operation.name()
    }

    pub fn has_tensors(&self) -> bool {
        self.operation.has_tensors()
    }

    /// The knob that stands for a parameter, if the parameter is a size of the inputs.
    pub fn knob_for(&self, name: &str) -> Option<&'static str> {
        self.links.iter().find_map(|link| match *link {
            Link::Size { param, knob } if param == name => Some(knob),
            _ => None,
        })
    }

    /// The names of the operation's parameters that a case may set.
    pub fn settable_params(&self) -> impl Iterator<Item = &str> {
        self.param_defaults.keys().map(String::as_str).filter(|name| self.knob_for(name).is_none())
    }

    /// The default of a knob, or of a parameter in the form `params.NAME`. `None` if the recipe and
    /// its operation do not read that key.
    pub fn default_of(&self, key: &str) -> Option<&Value> {
        let param = key.strip_prefix(PARAMS).filter(|name| self.knob_for(name).is_none());
        let of_operation = param.and_then(|name| self.param_defaults.get(name));
        of_operation.or_else(|| Some(&self.knobs.get(key)?.default))
    }
}

impl AnyPipeline {
    pub fn of<P: Pipeline>() -> Self {
        Self {
            switch: P::SWITCH,
            knobs: KnobSet::of::<P>(),
            reads_params_of: P::READS_PARAMS_OF,
            operations: P::operations,
            steps: |knobs, description| P::steps(&knobs.read(description.table())?, description),
            build: |knobs, builder| {
                P::build(&knobs.read(builder.step.description.table())?, builder)
            },
        }
    }
}
