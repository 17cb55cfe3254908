//! Faults in masks, descales, norms and activations: the `cpu` kernel on changed inputs, or with its
//! result changed. Those that build a mask take one sequence, without pages.

use anyhow::{Context, Result};
use kernproof_reference::call::Call;
use kernproof_reference::{DType, Memory};
use serde_json::json;

use crate::Model;
use crate::sparse::rewrite;

/// Changes the inputs of a call.
pub struct Edit<'a> {
    pub call: &'a mut Call,
    pub memory: &'a mut Memory,
}

pub fn change_inputs(model: &Model, call: &mut Call, memory: &mut Memory) -> Result<()> {
    let mut edit = Edit { call, memory };
    model.quirks.iter().try_for_each(|quirk| edit.apply(quirk))
}

impl Edit<'_> {
    fn apply(&mut self, quirk: &str) -> Result<()> {
        match quirk {
            "mask-inverted" => self.map("mask", |entry| f64::from(entry == 0.0)),
            "mask-as-numbers" => {
                let shape = self.call.inputs["mask"].shape.clone();
                self.put("mask", DType::F32, &shape, &self.values("mask")?)
            }
            "mask-scaled" => {
                let scale = number(self.call, "scale")?;
                self.map("mask", |entry| entry * scale)
            }
            "mask-capped" => self.cap_mask(),
            "tree-from-key-0" => {
                let (tree, width) = (self.values("mask")?, self.call.inputs["mask"].width());
                let queries = self.call.inputs["q"].shape[0];
                self.call.params["mask_keys"] = json!("all");
                self.put_mask(|query, key| key >= queries || tree[query * width + key] != 0.0)
            }
            "spans-longer" => self.rows("spans", |span| span[1] += 1.0),
            "spans-merged" => {
                // The last span ends where the first starts.
                let mut ends = self.values("spans")?;
                ends[0] = ends[6];
                let view = self.call.inputs["spans"].clone();
                self.put("spans", view.dtype, &view.shape, &ends)
            }
            "spans-lift-window" => {
                let (ends, window) = (self.values("spans")?, number(self.call, "window_left")?);
                self.call.params["window_left"] = json!(-1);
                self.put_mask(|query, key| {
                    let (query, key) = (query as f64, key as f64);
                    let holds_both =
                        |span: &[f64]| span[0] <= query.min(key) && query.max(key) < span[1];
                    query - key <= window || ends.chunks(2).any(holds_both)
                })
            }
            "descales-divided" => {
                self.map("k_descale", f64::recip).and(self.map("v_descale", f64::recip))
            }
            "descales-swapped" => {
                let [k, v] = ["k_descale", "v_descale"].map(|name| self.call.inputs[name].clone());
                self.call.inputs.extend([("k_descale".into(), v), ("v_descale".into(), k)]);
                Ok(())
            }
            "nibbles-read-swapped" => {
                let swap = |byte: f64| f64::from((byte as u8).rotate_left(4));
                self.map("k_cache", swap).and(self.map("v_cache", swap))
            }
            "nibbles-written-swapped" => {
                let swap = |row: &mut [f64]| row.chunks_mut(2).for_each(<[f64]>::reverse);
                self.rows("k", swap).and(self.rows("v", swap))
            }
            "gate-and-up-swapped" => self.rows("x", |row| row.rotate_left(row.len() / 2)),
            "gate-clamped-below" => {
                let limit = number(self.call, "limit")?;
                self.map("x", |x| x.max(-limit))
            }
            _ => Ok(()),
        }
    }

    pub fn values(&self, name: &str) -> Result<Vec<f64>> {
        Ok(self.memory.tensor(&self.call.inputs[name])?.to_vec())
    }

    pub fn put(&mut self, name: &str, dtype: DType, shape: &[usize], values: &[f64]) -> Result<()> {
        self.call.inputs.insert(name.to_owned(), self.memory.add_values(dtype, shape, values)?);
        Ok(())
    }

    pub fn rows(&mut self, name: &str, change: impl Fn(&mut [f64])) -> Result<()> {
        let (view, mut values) = (self.call.inputs[name].clone(), self.values(name)?);
        values.chunks_mut(view.width()).for_each(change);
        self.put(name, view.dtype, &view.shape, &values)
    }

    pub fn map(&mut self, name: &str, change: impl Fn(f64) -> f64) -> Result<()> {
        self.rows(name, |row| row.iter_mut().for_each(|x| *x = change(*x)))
    }

    fn put_mask(&mut self, is_visible: impl Fn(usize, usize) -> bool) -> Result<()> {
        let [queries, keys] = ["q", "k"].map(|name| self.call.inputs[name].shape[0]);
        let entries = (0..queries * keys).map(|at| f64::from(is_visible(at / keys, at % keys)));
        self.put("mask", DType::U8, &[1, 1, queries, keys], &Vec::from_iter(entries))
    }

    /// Gives a call with one head the mask that, added after the cap, does what its own does before it.
    fn cap_mask(&mut self) -> Result<()> {
        let (q, k, mask) = (self.values("q")?, self.values("k")?, self.values("mask")?);
        let [width, columns] = ["q", "mask"].map(|name| self.call.inputs[name].width());
        let (scale, cap) = (number(self.call, "scale")?, number(self.call, "softcap")?);
        let capped = |score: f64| cap * (score / cap).tanh();
        let mut entries = Vec::new();
        for (query, own) in q.chunks(width).zip(mask.chunks(columns)) {
            for (key, entry) in k.chunks(width).zip(own) {
                let score = scale * query.iter().zip(key).map(|(q, k)| q * k).sum::<f64>();
                entries.push(capped(score + entry) - capped(score));
            }
        }
        self.put("mask", DType::F32, &[1, 1, q.len() / width, k.len() / width], &entries)
    }
}

/// The norms here have no weight.
pub fn change_outputs(model: &Model, call: &Call, memory: &mut Memory) -> Result<()> {
    let input = |name: &str, memory: &Memory| memory.tensor(&call.inputs[name]).map(|x| x.to_vec());
    let mean_square = |x: &[f64]| x.iter().map(|x| x * x).sum::<f64>() / x.len() as f64;
    for quirk in &model.quirks {
        match quirk.as_str() {
            "eps-outside-root" | "one-mean" => {
                let (x, y, eps) = (input("x", memory)?, call.output("y")?, number(call, "eps")?);
                let (width, heads) = (y.width(), y.rows() / y.shape[0]);
                rewrite(y, memory, |row, y| {
                    let own = &x[row * width..][..width];
                    let divisor = match quirk.as_str() {
                        "one-mean" => {
                            (mean_square(&x[row / heads * heads * width..][..heads * width]) + eps)
                                .sqrt()
                        }
                        _ => mean_square(own).sqrt() + eps,
                    };
                    y.iter_mut().zip(own).for_each(|(y, x)| *y = x / divisor);
                })?
            }
            "residual-not-stored" => {
                let given = input("residual", memory)?;
                rewrite(call.output("residual")?, memory, |row, stored| {
                    stored.copy_from_slice(&given[row * stored.len()..][..stored.len()]);
                })?
            }
            "gate-clamped-late" => {
                let (x, limit) = (input("x", memory)?, number(call, "limit")?);
                rewrite(call.output("y")?, memory, |row, y| {
                    let (gates, ups) = x[2 * row * y.len()..].split_at(y.len());
                    for (y, (gate, up)) in y.iter_mut().zip(gates.iter().zip(ups)) {
                        *y = (gate / (1.0 + (-gate).exp())).min(limit) * up.clamp(-limit, limit);
                    }
                })?
            }
            "proportional-as-partial" => {
                let stretch = number(call, "partial_rotary_factor")?.recip();
                rewrite(call.output("inv_freq")?, memory, |_, frequencies| {
                    frequencies
                        .iter_mut()
                        .for_each(|frequency| *frequency = frequency.powf(stretch));
                })?
            }
            _ => {}
        }
    }
    Ok(())
}

fn number(call: &Call, name: &str) -> Result<f64> {
    call.params[name].as_f64().with_context(|| format!("`{name}` is no number"))
}
