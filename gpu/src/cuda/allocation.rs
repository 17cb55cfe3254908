//! The boundary to the CUDA driver: memory.

use anyhow::{Result, anyhow, ensure};
use cudarc::driver::{DriverError, result, sys};
use kernproof_reference::{Buffer, GUARD_BYTES, POISON};

use crate::unsupported;

/// Results come back in pieces of this size, and only those that changed are kept.
const DOWNLOAD_BYTES: usize = 4 << 20;

/// Poisoned device memory. Each buffer is its own allocation, so a sanitizer sees its ends.
pub struct Allocation {
    address: sys::CUdeviceptr,
    bytes: usize,
    fence: Option<Fence>,
}

/// Reserved addresses, of which the first `mapped` bytes exist.
struct Fence {
    start: sys::CUdeviceptr,
    mapped: usize,
    reserved: usize,
}

/// Working memory of a call, between guard zones.
pub struct Scratch(Allocation);

impl Allocation {
    pub fn new(bytes: usize) -> Result<Self> {
        // SAFETY: the memory is filled before anything reads it.
        let address = unsafe { result::malloc_sync(bytes.max(1)) };
        Self::poisoned(bytes, address.map(|address| Self { address, bytes, fence: None }))
    }

    pub fn for_buffer(buffer: &Buffer, device: sys::CUdevice) -> Result<Self> {
        let bytes = buffer.bytes().len();
        if !buffer.is_fenced {
            return Self::new(bytes);
        }
        let ending_at = |fence: Fence| Self {
            address: fence.start + (fence.mapped - bytes) as u64,
            bytes,
            fence: Some(fence),
        };
        Self::poisoned(bytes, Fence::new(bytes, device).map(ending_at))
    }

    fn poisoned(bytes: usize, allocation: Result<Self, DriverError>) -> Result<Self> {
        match allocation {
            Ok(allocation) => allocation.poison().map(|()| allocation),
            Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                unsupported!("the GPU has no room for a buffer of {bytes} bytes")
            }
            Err(DriverError(sys::CUresult::CUDA_ERROR_NOT_SUPPORTED)) => {
                unsupported!("a fence needs the driver's virtual memory API, which this GPU lacks")
            }
            Err(error) => Err(describe(error)),
        }
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn poison(&self) -> Result<()> {
        // SAFETY: that many bytes were allocated.
        unsafe { result::memset_d8_sync(self.address, POISON, self.bytes) }.map_err(describe)
    }

    pub fn upload(&self, buffer: &Buffer) -> Result<()> {
        ensure!(buffer.bytes().len() == self.bytes, "a buffer has changed its size");
        for extent in buffer.extents() {
            let address = self.address + extent.start as u64;
            let bytes = &buffer.bytes()[extent.clone()];
            // SAFETY: extents lie inside the buffer, and the allocation is as long.
            unsafe { result::memcpy_htod_sync(address, bytes) }.map_err(describe)?;
        }
        Ok(())
    }

    /// Inputs come back too, so that a stray write into one is seen.
    pub fn download(&self, buffer: &mut Buffer) -> Result<()> {
        let mut staging = vec![0_u8; DOWNLOAD_BYTES.min(buffer.bytes().len())];
        for extent in buffer.extents().to_vec() {
            for start in extent.clone().step_by(DOWNLOAD_BYTES) {
                let piece = start..extent.end.min(start + DOWNLOAD_BYTES);
                let fresh = &mut staging[..piece.len()];
                self.read(start, fresh)?;
                if buffer.bytes()[piece.clone()] != *fresh {
                    buffer.bytes_mut()[piece].copy_from_slice(fresh);
                }
            }
        }
        Ok(())
    }

    fn read(&self, start: usize, into: &mut [u8]) -> Result<()> {
        assert!(start + into.len() <= self.bytes);
        // SAFETY: the range lies inside the allocation.
        unsafe { result::memcpy_dtoh_sync(into, self.address + start as u64) }.map_err(describe)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.fence.is_none() {
            // SAFETY: the address is not used again. After a fault this fails, and the worker exits.
            let _ = unsafe { result::free_sync(self.address) };
        }
    }
}

impl Fence {
    fn new(bytes: usize, device: sys::CUdevice) -> Result<Self, DriverError> {
        let mut unit = 0;
        let mut start = 0;
        let mut handle = 0;
        // SAFETY: zero is a valid value of every field of the properties, each pointer is valid for
        // its call, and only addresses that were just reserved are mapped.
        unsafe {
            let mut properties: sys::CUmemAllocationProp = std::mem::zeroed();
            properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
            properties.location.id = device;
            let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
            sys::cuMemGetAllocationGranularity(&mut unit, &properties, least).result()?;
            let mapped = bytes.next_multiple_of(unit);
            sys::cuMemAddressReserve(&mut start, mapped + unit, 0, 0, 0).result()?;
            let fence = Self { start, mapped, reserved: mapped + unit };
            sys::cuMemCreate(&mut handle, mapped, &properties, 0).result()?;
            // The mapping keeps the memory alive.
            let mapping = sys::cuMemMap(start, mapped, 0, handle, 0).result();
            sys::cuMemRelease(handle).result().and(mapping)?;
            let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
            let access = sys::CUmemAccessDesc { location: properties.location, flags };
            sys::cuMemSetAccess(start, mapped, &access, 1).result().map(|()| fence)
        }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        // SAFETY: the addresses are not used again.
        unsafe {
            let _ = sys::cuMemUnmap(self.start, self.mapped);
            let _ = sys::cuMemAddressFree(self.start, self.reserved);
        }
    }
}

impl Scratch {
    pub fn new(bytes: usize) -> Result<Self> {
        Allocation::new(bytes + 2 * GUARD_BYTES).map(Self)
    }

    pub fn address(&self) -> u64 {
        self.0.address + GUARD_BYTES as u64
    }

    pub fn check_guards(&self) -> Result<()> {
        let bytes = self.0.bytes - 2 * GUARD_BYTES;
        for (side, start) in [("before", 0), ("past", GUARD_BYTES + bytes)] {
            let mut guard = [0; GUARD_BYTES];
            self.0.read(start, &mut guard)?;
            ensure!(
                guard == [POISON; GUARD_BYTES],
                "a kernel wrote {side} its scratch of {bytes} bytes"
            );
        }
        Ok(())
    }
}

pub fn describe(error: DriverError) -> anyhow::Error {
    let text = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
    anyhow!("{:?}: {text}", error.0)
}
