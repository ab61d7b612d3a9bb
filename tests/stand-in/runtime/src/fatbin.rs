//! Takes the PTX out of a fatbin, the container in which nvcc embeds a program's kernels.
//!
//! NVIDIA does not document the format. These offsets are those that nvcc 13.0 writes.

use std::ffi::CString;
use std::io::Read;

const HEADER: usize = 16;
const PTX: usize = 1;
const LZ4: usize = 0x2000;
const ZSTD: usize = 0x8000;

/// The little-endian integer of `len` bytes at `offset`.
fn field(bytes: &[u8], offset: usize, len: usize) -> Result<usize, String> {
    let bytes = bytes
        .get(offset..offset + len)
        .ok_or("the fatbin is cut short")?;
    Ok(bytes
        .iter()
        .rfold(0, |value, &byte| value << 8 | usize::from(byte)))
}

/// The entries of a fatbin.
///
/// # Safety
/// `start` must point to a fatbin that is never unmapped.
pub unsafe fn at(start: *const u8) -> &'static [u8] {
    // SAFETY: the header's second word is the length of the entries, which follow it.
    unsafe {
        std::slice::from_raw_parts(
            start.add(HEADER),
            start.cast::<usize>().add(1).read_unaligned(),
        )
    }
}

/// The first PTX among the entries.
pub fn ptx(mut entries: &[u8]) -> Result<CString, String> {
    while !entries.is_empty() {
        let header_len = field(entries, 4, 4)?;
        let len = header_len + field(entries, 8, 8)?;
        let (entry, rest) = entries
            .split_at_checked(len.max(1))
            .ok_or("the fatbin is cut short")?;
        if field(entry, 0, 2)? == PTX {
            let mut text = unpack(entry, &entry[header_len..])?;
            text.retain(|&byte| byte != 0);
            return Ok(CString::new(text).expect("the zeros are gone"));
        }
        entries = rest;
    }
    Err("the program has only machine code, and the stand-in needs PTX".into())
}

fn unpack(header: &[u8], payload: &[u8]) -> Result<Vec<u8>, String> {
    let compression = field(header, 40, 8)? & (LZ4 | ZSTD);
    if compression == 0 {
        return Ok(payload.into());
    }
    let packed = payload
        .get(..field(header, 16, 4)?)
        .ok_or("the fatbin is cut short")?;
    if compression == LZ4 {
        return lz4_flex::decompress(packed, field(header, 56, 8)?)
            .map_err(|error| error.to_string());
    }
    let mut text = Vec::new();
    let mut decoder =
        ruzstd::decoding::StreamingDecoder::new(packed).map_err(|error| error.to_string())?;
    decoder
        .read_to_end(&mut text)
        .map_err(|error| error.to_string())?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use ruzstd::encoding::{CompressionLevel, compress_to_vec};

    use super::*;

    const TEXT: &[u8] = b".version 9.0\n.target sm_90\n.target sm_90\n\0";
    const MACHINE_CODE: usize = 2;

    fn entry(kind: usize, flags: usize, payload: &[u8]) -> Vec<u8> {
        let padded = payload.len().next_multiple_of(8);
        let header = [
            kind | 64 << 32,
            padded,
            payload.len(),
            0,
            0,
            flags,
            0,
            TEXT.len(),
        ];
        let mut entry = [header.map(usize::to_le_bytes).as_flattened(), payload].concat();
        entry.resize(64 + padded, 0);
        entry
    }

    #[test]
    fn ptx_is_found_behind_machine_code_however_it_is_packed() {
        let zstd = compress_to_vec(TEXT, CompressionLevel::Fastest);
        for (flags, payload) in [
            (0, TEXT.to_vec()),
            (LZ4, lz4_flex::compress(TEXT)),
            (ZSTD, zstd),
        ] {
            let entries = [
                entry(MACHINE_CODE, 0, b"\x7fELF"),
                entry(PTX, flags, &payload),
            ]
            .concat();
            assert_eq!(ptx(&entries).unwrap().as_bytes_with_nul(), TEXT);
            assert!(
                ptx(&entries[..entries.len() - 1])
                    .unwrap_err()
                    .contains("cut short")
            );
        }
        assert!(
            ptx(&entry(MACHINE_CODE, 0, b"\x7fELF"))
                .unwrap_err()
                .contains("only machine code")
        );
    }
}
