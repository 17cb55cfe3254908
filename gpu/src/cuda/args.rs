//! Kernel arguments. Each struct is declared once, for both Rust and CUDA.

use bytemuck::NoUninit;
use kernproof_reference::{DType, Specials};

/// A type with the same layout on both sides.
pub trait CType {
    const NAME: &'static str;
    const ARRAY: &'static str = "";
}

macro_rules! c_types {
    ($($rust:ty => $name:literal $($array:literal)?),*) => {$(
        impl CType for $rust {
            const NAME: &'static str = $name;
            $(const ARRAY: &'static str = $array;)?
        }
    )*};
}

c_types!(
    i32 => "int", u32 => "unsigned", f32 => "float", i64 => "long long", u64 => "char*",
    f64 => "double", Descale => "Descale", Ending => "Ending",
    [i64; 4] => "long long" "[4]", Tensor => "Tensor", Format => "Format",
 Packed => "Packed", PageMap => "PageMap", Window => "Window",
    [f32; 16] => "float" "[16]", TurboSlot => "TurboSlot"
);

/// Declares a struct, and a `declaration()` of it in CUDA. `NoUninit` rejects implicit padding.
macro_rules! c_struct {
    ($(#[$meta:meta])* $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, bytemuck::NoUninit)]
        #[repr(C)]
        pub struct $name { $($(#[$field_meta])* pub $field: $type,)* }

        impl $name {
            pub fn declaration() -> String {
                use $crate::cuda::args::CType;
                let fields = [$(format!(" {} {}{};", <$type>::NAME, stringify!($field), <$type>::ARRAY)),*];
                format!("struct {} {{{} }};\n", stringify!($name), fields.concat())
            }
        }
    };
}
pub(super) use c_struct;

c_struct! {
    /// The default is an absent tensor.
    Tensor {
        data: u64,
        byte_strides: [i64; 4],
        dtype: i32,
        padding: i32,
    }
}

c_struct!(Format {
    exponent_bits: i32,
    fraction_bits: i32,
    bias: i32,
    largest_code: u32,
    nan_code: u32,
    specials: i32,
});

c_struct! {
    /// A cache of rows in pages. An unpacked matrix has pages of one row, and no codes.
    Packed {
        pages: Tensor,
        slots: i64,
        page_size: i32,
        /// Channels that are stored as codes, and how many share a scale.
        coded: i32,
        group_log2: i32,
        is_fp4: i32,
        /// F32, E4M3, or U8 for powers of two.
        scale_type: i32,
        /// In bytes. The bf16 channels follow `rest` bytes after the start of a row's codes.
        codes_pitch: i32,
        rest: i32,
        scales_start: i32,
        scales_pitch: i32,
        width: i32,
    }
}

c_struct! {
    /// From positions to slots. The default maps each to itself.
    PageMap {
        table: Tensor,
        row_request: Tensor,
        requests: i64,
        columns: i64,
        page_size: i64,
        page_stride: i64,
        base: i64,
        pages: i64,
    }
}

c_struct! {
    /// The columns that each row may use. Its end counts `pool` entries of `end` as one.
    Window {
        start: Tensor,
        end: Tensor,
        pool: i32,
        columns: i32,
    }
}

c_struct! {
    /// How TurboQuant stores one head of one token.
    TurboSlot {
        centroids: [f32; 16],
        width: i32,
        key_bits: i32,
        value_bits: i32,
        is_e4b15: i32,
        /// Where these fields start. The minimum follows the scale.
        norm: i32,
        values: i32,
        scale: i32,
        bytes: i32,
    }
}

c_struct! {
    /// The scales of Q, K or V. The default has none.
    Descale {
        /// By page, token, head and group. With `by_sequence`, a page is a sequence and a head a KV head.
        scales: Tensor,
        groups: i32,
        group_size: i32,
        by_sequence: i32,
        is_interleaved: i32,
    }
}

c_struct! {
    /// What `row_writer.cuh` makes of a row.
    Ending {
        /// The result by token and head, or its codes by token.
        y: Tensor,
        scale: Tensor,
        given_scale: Tensor,
        mode: i32,
        group_log2: i32,
        is_pow2: i32,
        eps: f32,
        min_scale: f32,
        amax_limit: f32,
    }
}

impl Tensor {
    /// Puts an axis of one head after the first.
    pub fn with_one_head(self) -> Self {
        let [a, b, c, _] = self.byte_strides;
        Self { byte_strides: [a, 0, b, c], ..self }
    }

    /// The same tensor from this entry of its first axis on.
    pub fn skip(self, rows: usize) -> Self {
        let data =
            if self.data == 0 { 0 } else { self.data + rows as u64 * self.byte_strides[0] as u64 };
        Self { data, ..self }
    }

    /// `strides` are in elements, for at most four axes.
    pub fn new(data: u64, dtype: DType, strides: &[usize]) -> Self {
        let stride =
            |axis: usize| strides.get(axis).map_or(0, |stride| (stride * dtype.size()) as i64);
        Self { data, byte_strides: std::array::from_fn(stride), dtype: dtype as i32, padding: 0 }
    }

    /// Puts an axis in front, along which nothing moves.
    pub fn broadcast(self) -> Self {
        let [a, b, c, _] = self.byte_strides;
        Self { byte_strides: [0, a, b, c], ..self }
    }
}

impl From<kernproof_reference::Format> for Format {
    fn from(format: kernproof_reference::Format) -> Self {
        let layout = format.layout();
        Self {
            exponent_bits: layout.exponent_bits as i32,
            fraction_bits: layout.fraction_bits as i32,
            bias: layout.bias,
            largest_code: layout.largest_code.into(),
            nan_code: layout.nan_code.unwrap_or_default().into(),
            specials: layout.specials as i32,
        }
    }
}

/// The declarations that every kernel starts with.
pub fn prelude() -> String {
    use DType::*;
    let structs = [
        Tensor::declaration,
        Format::declaration,
        Packed::declaration,
        PageMap::declaration,
        Window::declaration,
        TurboSlot::declaration,
        Descale::declaration,
        Ending::declaration,
    ];
    let mut text = structs.map(|declaration| declaration()).concat();
    let types = [F32, F16, BF16, E4M3, E4M3Fnuz, E5M2, I64, I32, U16, U8];
    let types = types.map(|dtype| (dtype.to_string().to_uppercase(), dtype as i32));
    let specials = [
        ("IEEE", Specials::Ieee),
        ("UNSIGNED_ZERO", Specials::UnsignedZero),
        ("FINITE", Specials::Finite),
        ("POWERS_OF_TWO", Specials::PowersOfTwo),
    ];
    for (name, value) in
        types.into_iter().chain(specials.map(|(name, kind)| (name.into(), kind as i32)))
    {
        text += &format!("constexpr int {name} = {value};\n");
    }
    use kernproof_reference::Format as Named;
    for (name, format) in [
        ("E4M3", Named::E4M3Fn),
        ("E4M3FNUZ", Named::E4M3Fnuz),
        ("E5M2", Named::E5M2),
        ("E2M1", Named::E2M1),
        ("E8M0", Named::E8M0),
    ] {
        let fields = bytemuck::cast_slice::<_, i32>(&[Format::from(format)])
            .iter()
            .map(i32::to_string)
            .collect::<Vec<_>>();
        text += &format!("#define {name}_FORMAT (Format{{{}}})\n", fields.join(", "));
    }
    text
}

pub fn bytes(args: &impl NoUninit) -> Vec<u8> {
    bytemuck::bytes_of(args).to_vec()
}
