//! What the row-wise kernels share: the choice of a build, and the end of a row.

use anyhow::Result;
use kernproof_reference::ops::fp8::fused;
use kernproof_reference::ops::fp8::quantize::{Cells, Granularity, Params};
use kernproof_reference::{DType, Format, View};

use super::{Launch, Planner, fp8_quantize, require_aligned};
use crate::cuda::Kernel;
use crate::cuda::args::{Ending, Tensor};
use crate::unsupported;

/// The channels that a thread takes from a wide row.
const THREAD_CHANNELS: usize = 32;
const MAX_THREADS: usize = 512;
/// Room for the kernels' reductions.
const STATIC_SHARED_BYTES: usize = 256;

/// A build of `eights.cuh`: for aligned tensors of one 16-bit type, or for any.
#[derive(Clone, Copy, PartialEq)]
pub struct Build(Option<DType>);

/// The constants of `row_writer.cuh`.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Plain,
    GroupScales,
    GivenScale,
    TokenScale,
}

/// How a kernel ends its rows.
pub struct End {
    pub build: Build,
    pub ending: Ending,
    /// The quantizer, if it is a launch of its own.
    pub then: Option<Launch>,
}

impl Build {
    const ANY: Self = Self(None);
    const ALL: [Self; 3] = [Self::ANY, Self(Some(DType::BF16)), Self(Some(DType::F16))];

    /// `sizes` are the numbers of channels at which the kernel starts or stops.
    pub fn choose<'a>(views: impl IntoIterator<Item = &'a View>, sizes: &[usize]) -> Self {
        let views = Vec::from_iter(views);
        let serves = |build: &Self| {
            let is_vector =
                |view: &&View| Some(view.dtype) == build.0 && require_aligned("", view, 8).is_ok();
            views.iter().all(is_vector) && sizes.iter().all(|size| size.is_multiple_of(8))
        };
        Self::ALL.into_iter().find(serves).unwrap_or(Self::ANY)
    }

    pub fn kernel(self, name: &'static str, args: String) -> Kernel {
        let defines = vec![
            ("VECTORS", self.0.is_some().into()),
            ("IS_BF16", (self.0 == Some(DType::BF16)).into()),
        ];
        Kernel { name, args, defines }
    }

    pub fn all(name: &'static str, args: &str) -> Vec<Kernel> {
        Self::ALL.map(|build| build.kernel(name, args.to_owned())).into()
    }
}

/// The threads of a block that takes this number of channels.
pub fn threads(channels: usize) -> usize {
    channels.div_ceil(THREAD_CHANNELS).next_multiple_of(32).min(MAX_THREADS)
}

impl End {
    pub fn keeps_the_row(&self) -> bool {
        self.ending.mode == Mode::TokenScale as i32
    }
}

impl Planner<'_> {
    /// The shared memory for a row of f32.
    pub(super) fn room_for_row(&self, channels: usize) -> Result<usize> {
        let bytes = 4 * channels.next_multiple_of(16);
        if bytes + STATIC_SHARED_BYTES > self.target.shared_bytes {
            unsupported!("a row of {channels} channels does not fit in shared memory");
        }
        Ok(bytes)
    }

    /// A tensor by token and head, also if it is a matrix.
    pub(super) fn by_head(&self, view: &View) -> Tensor {
        if view.shape.len() == 2 { self.tensor(view).with_one_head() } else { self.tensor(view) }
    }

    /// `views` are the kernel's other tensors, and `width` the channels of one head.
    pub(super) fn end_rows(
        &mut self,
        ending: &fused::Ending,
        views: &[&View],
        width: usize,
    ) -> Result<End> {
        let Some((settings, cells)) = &ending.quantizer else {
            let y = self.call.output("y")?;
            let build = Build::choose(views.iter().copied().chain([y]), &[width]);
            return Ok(End {
                build,
                ending: Ending { y: self.by_head(y), ..Ending::default() },
                then: None,
            });
        };
        let matrix @ [tokens, columns] = ending.matrix();
        let (q, scale, given_scale) =
            (self.output("q")?, self.output("scale")?, self.input("scale"));
        let build = Build::choose(views.iter().copied(), &[width]);
        let can_fuse = build != Build::ANY
            && tokens > 0
            && require_aligned("q", self.call.output("q")?, 8).is_ok();
        if let Some(mode) = fused_mode(settings, cells, width, columns).filter(|_| can_fuse) {
            let ending = Ending {
                y: q,
                scale,
                given_scale,
                mode: mode as i32,
                group_log2: cells.cell[1].ilog2() as i32,
                is_pow2: settings.pow2_scale.into(),
                eps: settings.eps as f32,
                min_scale: settings.min_scale as f32,
                amax_limit: settings.amax_limit.unwrap_or(f64::INFINITY) as f32,
            };
            return Ok(End { build, ending, then: None });
        }

        let x = self.temporary(DType::F32, &matrix)?;
        let y = Tensor::new(x.data, DType::F32, &[columns, width, 1]);
        let tensors = fp8_quantize::Args { x, given_scale, q, scale, ..Default::default() };
        Ok(End {
            build: Build::ANY,
            ending: Ending { y, mode: Mode::Plain as i32, ..Ending::default() },
            then: Some(fp8_quantize::launch(settings, matrix, tensors)?),
        })
    }
}

/// The quantizers that engines fuse: to E4M3, by group, by token, or with one given scale.
fn fused_mode(settings: &Params, cells: &Cells, width: usize, columns: usize) -> Option<Mode> {
    let size = cells.cell[1];
    let fits_a_warp =
        size.is_power_of_two() && (8..=256).contains(&size) && width.is_multiple_of(size);
    match (settings.granularity?, cells.scale) {
        _ if settings.format != Format::E4M3Fn || settings.fp8_max.is_some() => None,
        (Granularity::Tensor, Some(_)) => Some(Mode::GivenScale),
        (Granularity::Group, None) if fits_a_warp => Some(Mode::GroupScales),
        (Granularity::Token, None) if width == columns => Some(Mode::TokenScale),
        _ => None,
    }
}
