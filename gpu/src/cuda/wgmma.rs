//! Writes the wrappers of Hopper's `wgmma`, whose instruction names each register of its result.

use kernproof_reference::DType;

/// Overloads of `wgmma` for products of 64 rows and each of the `widths`. With 16-bit operands there is
/// also one that takes A from registers, and whose B is transposed.
pub fn declarations(dtype: DType, widths: &[usize]) -> String {
    let distinct = std::collections::BTreeSet::from_iter(widths.iter().copied());
    distinct.into_iter().map(|width| overloads(dtype, width)).collect()
}

/// `wgmma_by_rows`, which takes a 16-bit A from registers, and whose B is not transposed.
pub fn by_rows(dtype: DType, width: usize) -> String {
    wrapper("wgmma_by_rows", dtype, width, A::Registers, ", 0")
}

/// Where the first operand lies.
enum A {
    Memory,
    Registers,
}

fn overloads(dtype: DType, width: usize) -> String {
    if dtype.is_fp8() {
        return wrapper("wgmma", dtype, width, A::Memory, "");
    }
    wrapper("wgmma", dtype, width, A::Memory, ", 0, 0")
        + &wrapper("wgmma", dtype, width, A::Registers, ", 1")
}

/// `transposes` has the instruction's flags for the 16-bit operands that lie in memory.
fn wrapper(name: &str, dtype: DType, width: usize, a: A, transposes: &str) -> String {
    let depth = 32 / dtype.size();
    let registers = width / 2;
    let list = |item: fn(usize) -> String| Vec::from_iter((0..registers).map(item)).join(", ");
    let results = list(|at| format!("%{at}"));
    let bindings = list(|at| format!(r#""+f"(c[{}][{}])"#, at / 4, at % 4));
    // The inputs are numbered from `adds` on.
    let [adds, b, a0, a1, a2, a3] = std::array::from_fn(|at| registers + at);
    let (a_declared, a_operand, a_bound) = match a {
        A::Memory => ("unsigned long long a", format!("%{a0}"), r#""l"(a)"#),
        A::Registers => (
            "const unsigned (&a)[4]",
            format!("{{%{a0}, %{a1}, %{a2}, %{a3}}}"),
            r#""r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])"#,
        ),
    };
    format!(
        r#"__device__ inline void {name}(float (&c)[{}][4], {a_declared}, unsigned long long b, int adds) {{
    asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, %{adds}, 0; "
                 "wgmma.mma_async.sync.aligned.m64n{width}k{depth}.f32.{dtype}.{dtype} {{{results}}}, {a_operand}, %{b}, adds, 1, 1{transposes}; }}"
                 : {bindings} : "r"(adds), "l"(b), {a_bound});
}}
"#,
        width / 8
    )
}
