//! Every documented item of `kernproof-reference`, by its path and with its type.

use kernproof_reference::{
    DType, Element, Error, Expected, Format, Inputs, Memory, Operation, Output, Params, Precision,
    Result, Rule, Scope, View,
};

#[test]
fn a_program_written_against_the_documented_items_still_works() -> Result<()> {
    let mut memory = Memory::default();
    let x: View = memory.add_values(DType::F32, &[1, 4], &[1.0, 4.0, 3.0, 2.0])?;
    let View { buffer, offset, dtype, shape, strides, .. } =
        memory.add_bytes(DType::U8, &[2], &[1, 2])?;
    assert_eq!((buffer, offset > 0, dtype.size(), shape, strides), (1, true, 1, vec![2], vec![1]));

    let (op, params): (&Operation, Params) = (Operation::named("nm_sparsify")?, Params::new());
    let inputs = Inputs::new(&memory, [("x", &x)])?;
    let Output { name, shape, dtype, exact, optional, in_place, .. } =
        op.outputs(&params, &inputs)?.remove(0);
    assert_eq!(
        (name, shape, dtype, exact, optional, in_place),
        ("y", vec![1, 4], DType::F32, true, false, false)
    );

    let mut scope = Scope::default();
    (scope.precision, scope.max_tokens) = (Precision::default(), Some(2));
    let Precision {
        p,
        accumulator,
        partials,
        dequantized,
        scores,
        intermediates,
        prescaled_q,
        fast_accumulation,
        exp_error,
        tanh_error,
        ..
    } = scope.precision;
    assert_eq!([p, accumulator, partials, dequantized, scores, intermediates], [None::<DType>; 6]);
    assert_eq!(
        (prescaled_q, fast_accumulation, exp_error, tanh_error),
        (false, false, None::<f64>, None::<f64>)
    );

    let Expected { name, rule, starts, elements, widened, .. } =
        op.expect(&params, &inputs, &scope)?.remove(0);
    let Element { value, bound, sigma, .. } = elements[[0, 1]];
    assert_eq!((name, starts, widened, value, bound, sigma), ("y", vec![0], 0, 4.0, 0.0, 0.0));
    assert!(!matches!(
        rule,
        Rule::Exact | Rule::Invariant | Rule::Codes(_) | Rule::Budget { independent: 0.0.., .. }
    ));
    assert_eq!(rule, Rule::Values);

    let refusal: Error = op.answer(&params).unwrap_err();
    #[allow(deprecated, reason = "a released name stays")]
    let is_plain = op.is_plain();
    assert!(op.has_tensors() && !is_plain);
    assert!(refusal.to_string().contains(op.name()) && Operation::all().len() > 1);
    Ok(())
}

#[test]
fn the_types_and_formats_keep_their_names() {
    use {DType as D, Format as F};
    let types = [
        D::F64,
        D::F32,
        D::F16,
        D::BF16,
        D::E4M3,
        D::E5M2,
        D::I64,
        D::I32,
        D::U16,
        D::U8,
        D::E4M3Fnuz,
    ];
    assert_eq!(
        types.map(|dtype| dtype.to_string()).join(" "),
        "f64 f32 f16 bf16 e4m3 e5m2 i64 i32 u16 u8 e4m3fnuz"
    );
    let formats = [F::E4M3Fn, F::E4M3Fnuz, F::E5M2, F::E5M2Fnuz, F::E2M1, F::BF16, F::F16, F::E8M0];
    assert_eq!(
        formats.map(|format| format.to_string()).join(" "),
        "e4m3fn e4m3fnuz e5m2 e5m2fnuz e2m1 bf16 f16 e8m0"
    );
    let format = F::E2M1;
    assert_eq!((format.codes(), format.largest(), format.decode(7)), (16, 6.0, 6.0));
    assert_eq!((format.encode(1.0), format.encode_saturating(9.0)), (Some(2), Some(7)));
}
