use anyhow::Result;
use kernproof_reference::ops::cache_write::{Problem, Side};
use kernproof_reference::{Inputs, Params};

use super::Written;

pub fn run(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let Problem { pages, writes, sides, .. } = Problem::bind(params, inputs)?;
    let write = |side: &Side| {
        let width = side.new.view.width();
        let mut values = vec![0.0; writes.len() * pages.heads * width];
        let heads = writes.iter().flat_map(|write| (0..pages.heads).map(move |head| (write, head)));
        let rows = heads.zip(values.chunks_mut(width)).map(|(((token, slot), head), into)| {
            side.new.read_f32((token * pages.heads + head) * width, into);
            pages.row(*slot, head)
        });
        let rows = Some(rows.collect());
        if let Some(scale) = side.scale {
            let largest = side.cache.dtype().largest() as f32;
            values.iter_mut().for_each(|x| *x = (*x / scale).clamp(-largest, largest));
        }
        Written { name: side.cache_name, rows, values }
    };
    Ok(sides.iter().map(write).collect())
}
