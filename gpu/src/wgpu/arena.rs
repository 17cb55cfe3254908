//! The memory of one call: one range of addresses, held by as many storage buffers as it takes.

use std::mem::offset_of;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use kernproof_reference::Memory;
use wgpu::BufferUsages;

use super::device::Gpu;
use super::ops::LaunchPlan;
use crate::unsupported;

/// Addresses have 32 bits.
const MAX_BYTES: usize = 1 << 32;
const MAX_BANK_BYTES: u64 = 1 << 30;
/// Transfers pass through the host's memory in batches of this size.
const STAGING_BYTES: usize = 32 << 20;

/// Kernels are compiled for each of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Banks {
    /// A power of two.
    pub bytes: usize,
    pub count: usize,
}

pub struct Arena<'a> {
    gpu: &'a Gpu,
    plan: &'a LaunchPlan,
    bank_bytes: usize,
    pub banks: Vec<wgpu::Buffer>,
    /// The counts of the [`Status`], if the GPU has done all that it was given.
    groups: u32,
    uploads: u32,
}

/// The first words of the arena. Metal may abort work without wgpu noticing, and what is missing
/// would then pass for a wrong result. So the work is counted here, and each read checks the counts.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Status {
    /// `entry.wgsl` writes this word and the next.
    has_cut_loops: u32,
    finished_groups: u32,
    uploads: u32,
}

/// Bytes of one of the call's buffers that lie in one bank.
struct Piece {
    buffer: usize,
    bytes: Range<usize>,
}

impl Banks {
    pub fn holding(total: usize, limits: &wgpu::Limits) -> Result<Self> {
        let largest = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        let bytes = 1 << largest.clamp(4, MAX_BANK_BYTES).ilog2();
        let needed = total.div_ceil(bytes);
        let most = limits.max_storage_buffers_per_shader_stage;
        let mebibytes = total.div_ceil(1 << 20);
        if total > MAX_BYTES {
            unsupported!("the call spans {mebibytes} MiB, past the 4 GiB of 32-bit addresses");
        }
        if needed > most as usize {
            unsupported!(
                "the call spans {mebibytes} MiB, past the adapter's limits: \
                 max_storage_buffers_per_shader_stage is {most}, and \
                 max_storage_buffer_binding_size is {largest}"
            );
        }
        Ok(Self { bytes, count: needed.next_power_of_two().min(most as usize) })
    }
}

impl<'a> Arena<'a> {
    /// Zeroed, as the plan expects of its scratch.
    pub fn new(gpu: &'a Gpu, plan: &'a LaunchPlan, Banks { bytes, count }: Banks) -> Result<Self> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let bank =
            |at: usize| gpu.buffer(plan.bytes.saturating_sub(at * bytes).clamp(4, bytes), usage);
        let banks = (0..count).map(bank).collect::<Result<_>>()?;
        Ok(Self { gpu, plan, bank_bytes: bytes, banks, groups: 0, uploads: 0 })
    }

    pub fn upload(&mut self, memory: &Memory) -> Result<()> {
        for (address, words) in &self.plan.constants {
            self.write(*address, bytemuck::cast_slice(words));
        }
        for batch in self.batches(memory) {
            for Piece { buffer, bytes } in batch {
                let address = self.plan.addresses[buffer] + bytes.start;
                let held = &memory.buffers()[buffer].bytes()[bytes];
                let (words, rest) = held.split_at(held.len() / 4 * 4);
                self.write(address, words);
                if !rest.is_empty() {
                    self.write(address + words.len(), &[rest, &[0; 3]].concat()[..4]);
                }
            }
            self.finish_upload()?;
        }
        // Even without buffers, the status must differ from the zeros of a read that never ran.
        if self.uploads == 0 { self.finish_upload() } else { Ok(()) }
    }

    fn finish_upload(&mut self) -> Result<()> {
        self.uploads += 1;
        self.write(offset_of!(Status, uploads), &self.uploads.to_le_bytes());
        self.read(&[]).map(drop)
    }

    /// Notes that this many more workgroups were dispatched.
    pub fn expect_groups(&mut self, count: usize) {
        self.groups = self.groups.wrapping_add(count as u32);
    }

    /// Inputs come back too, so that a stray write into one is seen.
    pub fn download(&self, memory: &mut Memory) -> Result<()> {
        for batch in self.batches(memory) {
            let range = |Piece { buffer, bytes }: &Piece| {
                let address = self.plan.addresses[*buffer] + bytes.start;
                address..address + bytes.len().next_multiple_of(4)
            };
            let (staged, _) = self.read(&Vec::from_iter(batch.iter().map(range)))?;
            let mut rest = &staged[..];
            for Piece { buffer, bytes } in batch {
                let buffer = &mut memory.buffers_mut()[buffer];
                let fresh = &rest[..bytes.len()];
                rest = &rest[bytes.len().next_multiple_of(4)..];
                if buffer.bytes()[bytes.clone()] != *fresh {
                    buffer.bytes_mut()[bytes].copy_from_slice(fresh);
                }
            }
        }
        Ok(())
    }

    /// Whether a kernel has found that the driver left its loops early.
    pub fn has_cut_loops(&self) -> Result<bool> {
        Ok(self.read(&[])?.1.has_cut_loops != 0)
    }

    /// The extents of all buffers, each from the start of a word on.
    fn batches(&self, memory: &Memory) -> Vec<Vec<Piece>> {
        let mut batches = Vec::<Vec<Piece>>::new();
        let mut room = 0;
        for (buffer, host) in memory.buffers().iter().enumerate() {
            for extent in host.extents() {
                let end = extent.end.next_multiple_of(4).min(host.bytes().len());
                let mut start = extent.start / 4 * 4;
                while start < end {
                    if room == 0 {
                        batches.push(Vec::new());
                        room = STAGING_BYTES;
                    }
                    let in_bank = (self.plan.addresses[buffer] + start) % self.bank_bytes;
                    let length = (end - start).min(room).min(self.bank_bytes - in_bank);
                    let last = batches.len() - 1;
                    batches[last].push(Piece { buffer, bytes: start..start + length });
                    (start, room) = (start + length, room - length.next_multiple_of(4));
                }
            }
        }
        batches
    }

    fn write(&self, mut address: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let bank = address / self.bank_bytes;
            let offset = address % self.bank_bytes;
            let (here, rest) = bytes.split_at(bytes.len().min(self.bank_bytes - offset));
            self.gpu.queue.write_buffer(&self.banks[bank], offset as u64, here);
            (address, bytes) = (address + here.len(), rest);
        }
    }

    /// These ranges of whole words, one after the other. Each lies in one bank.
    fn read(&self, ranges: &[Range<usize>]) -> Result<(wgpu::BufferView, Status)> {
        // The status is copied last, so it vouches for the copies before it.
        let ranges = [ranges, std::slice::from_ref(&(0..size_of::<Status>()))].concat();
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let staging = self.gpu.buffer(ranges.iter().map(Range::len).sum(), usage)?;
        self.gpu.submit(Some(&staging), |encoder| {
            let mut filled = 0;
            for range in &ranges {
                let bank = range.start / self.bank_bytes;
                let offset = range.start % self.bank_bytes;
                let bank = &self.banks[bank];
                let length = range.len() as u64;
                encoder.copy_buffer_to_buffer(bank, offset as u64, &staging, filled, length);
                filled += length;
            }
        })?;
        let lost = "the device was lost: its driver aborted work without an error";
        let staged = staging.get_mapped_range(..).context("reading the results back")?;
        let status: Status =
            bytemuck::pod_read_unaligned(&staged[staged.len() - size_of::<Status>()..]);
        let (finished, dispatched) = (status.finished_groups, self.groups);
        ensure!(status.uploads == self.uploads, "{lost}, in a transfer");
        ensure!(finished == dispatched, "{lost}, and {finished} of {dispatched} workgroups ended");
        Ok((staged, status))
    }
}
