//! A kernel's arguments. They are matched by name to the `Args` of its source.

use anyhow::{Result, bail};
use kernproof_reference::{DType, Format, Specials, View};
use wgpu::naga::{Handle, Module, ScalarKind, Type, TypeInner};

use crate::unsupported;

/// Kernels keep counts in 32 bits, with room to add two of them.
pub const MAX_COUNT: usize = 1 << 30;

/// The arguments of these names. A field that is left out is zero, or an absent tensor.
macro_rules! args {
    ($($name:ident $(: $value:expr)?),* $(,)?) => {
        $crate::wgpu::args::Value::Fields(vec![
            $((stringify!($name), $crate::wgpu::args::args!(@value $name $($value)?))),*
        ])
    };
    (@value $name:ident) => { $crate::wgpu::args::Value::from($name.clone()) };
    (@value $name:ident $value:expr) => { $crate::wgpu::args::Value::from($value) };
}
pub(super) use args;

#[derive(Clone, Debug)]
pub enum Value {
    Absent,
    Count(usize),
    Word(u32),
    /// Also for a field of `Bits`.
    Float(f32),
    Vector(Vec<u32>),
    Fields(Vec<(&'static str, Value)>),
}

/// A tensor in the arena.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub address: usize,
    pub dtype: DType,
    /// What the elements are codes of. `None` for f32 and for integers.
    pub format: Option<Format>,
    pub shape: Vec<usize>,
    /// The step along each axis, in bytes.
    pub strides: Vec<usize>,
}

impl Value {
    /// Adds the fields of another value, if it has any.
    pub fn and(self, more: Self) -> Self {
        match (self, more) {
            (Self::Fields(own), Self::Fields(more)) => Self::Fields([own, more].concat()),
            (own, _) => own,
        }
    }

    /// Writes the value into zeroed words, in the layout of a type.
    pub fn encode(&self, module: &Module, layout: Handle<Type>, into: &mut [u32]) -> Result<()> {
        match (self, &module.types[layout].inner) {
            (Self::Absent, _) => {}
            (Self::Count(count), _) if *count > MAX_COUNT => {
                unsupported!("a count of {count} is past the kernels' limit of 2^30")
            }
            (Self::Count(count), TypeInner::Scalar(scalar)) if scalar.kind != ScalarKind::Float => {
                into[0] = *count as u32
            }
            (Self::Word(word), TypeInner::Scalar(scalar)) if scalar.kind != ScalarKind::Float => {
                into[0] = *word
            }
            (Self::Float(x), TypeInner::Scalar(_)) => into[0] = x.to_bits(),
            (Self::Vector(words), TypeInner::Vector { size, .. }) => {
                if words.len() > *size as usize {
                    unsupported!("{} axes are past the kernels' limit of 4", words.len());
                }
                into[..words.len()].copy_from_slice(words);
            }
            (Self::Fields(fields), TypeInner::Struct { members, .. }) => {
                for (name, value) in fields {
                    let Some(member) = members.iter().find(|m| m.name.as_deref() == Some(name))
                    else {
                        bail!("the kernel has no argument `{name}`");
                    };
                    value.encode(module, member.ty, &mut into[member.offset as usize / 4..])?;
                }
            }
            (value, wanted) => bail!("the kernel takes {wanted:?}, not {value:?}"),
        }
        Ok(())
    }
}

impl Tensor {
    /// The view of a buffer that starts at this address.
    pub fn new(start: usize, view: &View) -> Self {
        let size = view.dtype.size();
        Self {
            address: start + view.offset,
            dtype: view.dtype,
            format: view.dtype.format(),
            shape: view.shape.clone(),
            strides: view.strides.iter().map(|stride| stride.wrapping_mul(size)).collect(),
        }
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// With one more axis, along which nothing changes.
    pub fn repeated(mut self, axis: usize) -> Self {
        self.shape.insert(axis, 1);
        self.strides.insert(axis, 0);
        self
    }

    /// An axis of size 1 then serves every index.
    pub fn repeating(mut self) -> Self {
        let axes = self.strides.iter_mut().zip(&self.shape);
        axes.filter(|(_, size)| **size == 1).for_each(|(stride, _)| *stride = 0);
        self
    }

    pub fn swapped(mut self, first: usize, second: usize) -> Self {
        self.shape.swap(first, second);
        self.strides.swap(first, second);
        self
    }

    /// A part of the first axis.
    pub fn rows(mut self, first: usize, count: usize) -> Self {
        self.address += first * self.strides[0];
        self.shape[0] = count;
        self
    }

    /// With its first row under this index. No lower one may be used.
    pub fn starting_at(mut self, index: usize) -> Self {
        self.address = self.address.wrapping_sub(index * self.strides[0]);
        self
    }

    /// With the first axis cut into two, of which the second has this size.
    pub fn grouped(mut self, size: usize) -> Self {
        self.shape.splice(..1, [self.shape[0] / size, size]);
        self.strides.insert(0, size * self.strides[0]);
        self
    }

    /// For a kernel that numbers the elements in row-major order.
    pub fn flat(&self) -> Value {
        let mut shape = Vec::<usize>::new();
        let mut strides = Vec::<usize>::new();
        for (&size, &stride) in self.shape.iter().zip(&self.strides).rev() {
            match (shape.last_mut(), strides.last()) {
                _ if size == 1 => {}
                (Some(inner), Some(step)) if inner.wrapping_mul(*step) == stride => *inner *= size,
                _ => {
                    shape.push(size);
                    strides.push(stride);
                }
            }
        }
        shape.resize(shape.len().max(4), 1);
        args! { tensor: Self { strides, ..self.clone() }, shape: &shape[..] }
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        let size = tensor.dtype.size();
        args! {
            strides: &tensor.strides[..],
            address: tensor.address as u32,
            mask: u32::MAX >> (32 - 8 * size.min(4)),
            last_word: size / 8,
            format: tensor.format.map_or(DType::F32.into(), Self::from),
        }
    }
}

impl From<Format> for Value {
    fn from(format: Format) -> Self {
        let layout = format.layout();
        let specials: u32 = match layout.specials {
            Specials::Ieee => 0,
            // E8M0 has functions of its own.
            Specials::NanOnly | Specials::PowersOfTwo => 1,
            Specials::UnsignedZero => 2,
            Specials::Finite => 3,
        };
        args! {
            sign_bit: 1_u32 << (layout.exponent_bits + layout.fraction_bits),
            fraction_bits: layout.fraction_bits,
            bias: layout.bias as u32,
            largest_code: u32::from(layout.largest_code),
            nan_code: layout.nan_code.map(u32::from),
            specials,
        }
    }
}

/// The format that a value is rounded to.
impl From<DType> for Value {
    fn from(dtype: DType) -> Self {
        let single = || {
            args! {
                sign_bit: 1_u32 << 31,
                fraction_bits: 23_u32,
                bias: 127_u32,
                largest_code: f32::MAX.to_bits(),
                nan_code: f32::NAN.to_bits(),
            }
        };
        dtype.format().map_or_else(single, Self::from)
    }
}

/// Addresses wrap at 2^32, so strides may too.
impl From<&[usize]> for Value {
    fn from(values: &[usize]) -> Self {
        Self::Vector(values.iter().map(|value| *value as u32).collect())
    }
}

impl<T: Into<Self>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Absent, T::into)
    }
}

impl From<usize> for Value {
    fn from(count: usize) -> Self {
        Self::Count(count)
    }
}

impl From<u32> for Value {
    fn from(word: u32) -> Self {
        Self::Word(word)
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Word(flag.into())
    }
}

impl From<f32> for Value {
    fn from(x: f32) -> Self {
        Self::Float(x)
    }
}

impl From<f64> for Value {
    fn from(x: f64) -> Self {
        Self::Float(x as f32)
    }
}
