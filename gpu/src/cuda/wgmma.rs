//! Writes the wrappers of Hopper's `wgmma`, whose instruction names each register of its result.

use kernproof_reference::DType;

/// Overloads of `wgmma` for products of 64 rows and each of the `widths`. With 16-bit operands there is
/// also one that takes A from registers, and whose B is transposed.
pub fn declarations(dtype: DType, widths: &[usize]) -> String {
    let distinct = std::collections::BTreeSet::from_iter(widths.iter().copied());
    distinct.into_iter().map(|width| overloads(dtype, width)).collect()
}

fn overloads(dtype: DType, width: usize) -> String {
    let depth = 32 / dtype.size();
    let registers = width / 2;
    let list = |item: fn(usize) -> String| Vec::from_iter((0..registers).map(item)).join(", ");
    let results = list(|at| format!("%{at}"));
    let bindings = list(|at| format!(r#""+f"(c[{}][{}])"#, at / 4, at % 4));
    // The inputs are numbered from `adds` on.
    let [adds, b, a0, a1, a2, a3] = std::array::from_fn(|at| registers + at);
    let overload = |a_declared: &str, operands: String, a_bound: &str| {
        format!(
            r#"__device__ inline void wgmma(float (&c)[{}][4], {a_declared}, unsigned long long b, int adds) {{
    asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, %{adds}, 0; "
                 "wgmma.mma_async.sync.aligned.m64n{width}k{depth}.f32.{dtype}.{dtype} {{{results}}}, {operands}; }}"
                 : {bindings} : "r"(adds), "l"(b), {a_bound});
}}
"#,
            width / 8
        )
    };
    let untransposed = if dtype.is_fp8() { "" } else { ", 0, 0" };
    let operands = format!("%{a0}, %{b}, adds, 1, 1{untransposed}");
    let from_memory = overload("unsigned long long a", operands, r#""l"(a)"#);
    if dtype.is_fp8() {
        return from_memory;
    }
    from_memory
        + &overload(
            "const unsigned (&a)[4]",
            format!("{{%{a0}, %{a1}, %{a2}, %{a3}}}, %{b}, adds, 1, 1, 1"),
            r#""r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])"#,
        )
}
