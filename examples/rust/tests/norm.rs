//! An RMS norm, judged on tensors of its own and on kernproof's cases.

use anyhow::Result;
use kernproof_judge::{Array, Check};
use kernproof_suite::{Call, Suite};
use ndarray::{ArrayD, IxDyn};

fn rms_norm(mut x: ArrayD<f32>, eps: f32) -> ArrayD<f32> {
    for mut row in x.rows_mut() {
        row /= (row.dot(&row) / row.len() as f32 + eps).sqrt();
    }
    x
}

fn serve(call: &mut Call, eps: f64) -> Result<()> {
    call.support_only(&["x", "weight"], &["eps"])?;
    let mut y = rms_norm(call.input("x")?.mapv(|x| x as f32), eps as f32);
    if call.has_input("weight") {
        y *= &call.input("weight")?.mapv(|x| x as f32);
    }
    call.set_output("y", &y)
}

#[test]
fn it_is_right_on_a_strided_view_and_on_a_slice() -> Result<()> {
    let x = ArrayD::from_shape_fn(IxDyn(&[64, 5]), |at| (at[0] * 7 + at[1]) as f32 % 5.0 - 2.0);
    let y = rms_norm(x.t().to_owned(), 1e-6);
    let call = Check::new("rms_norm")?.input("x", x.t().into());
    call.clone().output("y", y.view().into()).assert_conforms();

    let too_large = Vec::from_iter(y.iter().map(|y| y * 1.01));
    let verdict = call.output("y", Array::from_slice(&[5, 64], &too_large)?).judge()?;
    assert!(!verdict.is_ok(), "{verdict}");
    Ok(())
}

#[test]
fn it_passes_the_suite() -> Result<()> {
    let eps = |call: &Call| call.params()["eps"].as_f64().unwrap_or_default();
    Suite::new(["rms_norm"]).run(|call| serve(call, eps(call)))?.assert_passed();
    Ok(())
}

#[test]
fn with_another_eps_it_does_not() -> Result<()> {
    let report = Suite::new(["rms_norm"]).run(|call| serve(call, 1e-2))?;
    assert!(!report.is_ok() && report.to_string().contains("WRONG rms_norm/"), "{report}");
    Ok(())
}

#[test]
fn refusing_every_case_is_no_pass() -> Result<()> {
    assert!(!Suite::new(["rms_norm"]).run(|call| call.support_only(&[], &[]))?.is_ok());
    Ok(())
}
