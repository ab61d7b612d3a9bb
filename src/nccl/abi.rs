//! NCCL's enums and structs, and the checks on plain arguments.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::MaybeUninit;

use ringfold::raw::{ElementType, Format};

use crate::nccl::settings::Encryption;
use crate::nccl::status::{Failure, Outcome};

/// Where a result goes, if the caller gave a place.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// `cudaStream_t`.
pub type RawStream = *mut c_void;

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Id(pub [u8; ringfold::UniqueId::BYTES]);

/// Refuses a null pointer.
#[inline(always)]
pub fn given<T>(name: &str, pointer: Option<T>) -> Outcome<T> {
    pointer.ok_or_else(|| Failure::argument(format_args!("{name} is NULL")))
}

/// Hands a result to the caller.
pub fn put<T>(name: &str, out: Out<T>, value: T) -> Outcome {
    given(name, out)?.write(value);
    Ok(())
}

/// Refuses a negative number.
pub fn natural(name: &str, value: c_int) -> Outcome<usize> {
    usize::try_from(value)
        .map_err(|_| Failure::argument(format_args!("{name} is {value}, below zero")))
}

/// Refuses what is not one of `size` ranks.
#[inline(always)]
pub fn rank_among(name: &str, rank: c_int, size: usize) -> Outcome<usize> {
    let valid = usize::try_from(rank).ok().filter(|&rank| rank < size);
    valid.ok_or_else(|| {
        Failure::argument(format_args!("{name} is {rank}, but there are {size} ranks"))
    })
}

/// A C array. It may be null if it is empty.
///
/// # Safety
///
/// `start` is null, or points to `len` elements that stay unchanged for `'a`.
pub unsafe fn array<'a, T>(name: &str, start: *const T, len: usize) -> Outcome<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    given(name, (!start.is_null()).then_some(()))?;
    // SAFETY: it is not null, and the caller guarantees the rest.
    Ok(unsafe { std::slice::from_raw_parts(start, len) })
}

/// The types that `ringfold.h` adds. Their codes leave room for NCCL to add types of its own.
const RINGFOLD_INT16: c_int = 100;
const RINGFOLD_UINT16: c_int = 101;

/// The format of an `ncclDataType_t`.
#[inline(always)]
pub fn format(datatype: c_int) -> Outcome<Format> {
    use ElementType::*;
    const KINDS: [ElementType; 12] = [
        I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2,
    ];
    let kind = match datatype {
        RINGFOLD_INT16 => Some(I16),
        RINGFOLD_UINT16 => Some(U16),
        _ => KINDS.get(datatype as usize).copied(),
    };
    let format = kind.and_then(Format::of);
    format.ok_or_else(|| Failure::argument(format_args!("{datatype} is not an ncclDataType_t")))
}

/// The start of each struct that grows with NCCL's versions.
#[repr(C)]
pub struct Versioned {
    size: usize,
    magic: c_uint,
    version: c_uint,
}

impl Versioned {
    /// The size of the caller's version of the struct.
    ///
    /// # Safety
    ///
    /// `start` points to a struct that begins with these fields.
    pub unsafe fn size(start: *const Self, initializer: &str) -> Outcome<usize> {
        // SAFETY: the caller's promise.
        let Self { size, magic, .. } = unsafe { start.read() };
        if magic != 0xcafe_beef || size < size_of::<Self>() {
            return Err(Failure::argument(format_args!(
                "the struct was not set up with {initializer}"
            )));
        }
        Ok(size)
    }

    /// The field at `offset`, unless the struct is null or its version ends before that.
    ///
    /// # Safety
    ///
    /// `start` is null, or points to a struct as long as it says, which has a `T` there if it reaches so far.
    unsafe fn field<T>(start: *const Self, initializer: &str, offset: usize) -> Outcome<Option<T>> {
        // SAFETY: the caller's promise, and the pointer is not null.
        if start.is_null() || unsafe { Self::size(start, initializer) }? < offset + size_of::<T>() {
            return Ok(None);
        }
        // SAFETY: the field lies within the struct.
        Ok(Some(unsafe { start.byte_add(offset).cast::<T>().read() }))
    }
}

/// A pointer from C to an `ncclConfig_t` of any version, or null.
#[repr(transparent)]
pub struct CommConfig(*const Versioned);

impl CommConfig {
    pub const NONE: Self = Self(std::ptr::null());

    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Its one field that is not tuning, if that is set.
    pub fn blocking(&self) -> Outcome<Option<bool>> {
        // SAFETY: only C makes one that is not null, and every version has this field here.
        match unsafe { Versioned::field::<c_int>(self.0, "NCCL_CONFIG_INITIALIZER", 16) }? {
            None | Some(c_int::MIN) => Ok(None),
            Some(value @ (0 | 1)) => Ok(Some(value == 1)),
            Some(value) => Err(Failure::argument(format_args!(
                "config.blocking is {value}, not 0 or 1"
            ))),
        }
    }
}

/// A pointer from C to an `ncclCollConfig_t` of any version, or null.
#[repr(transparent)]
pub struct CallConfig(*const Versioned);

impl CallConfig {
    /// Refuses its one field that is not tuning.
    pub fn check(&self) -> Outcome {
        // SAFETY: only C makes one, and every version that is long enough has a pointer here.
        match unsafe { Versioned::field::<usize>(self.0, "NCCL_COLLCONFIG_INITIALIZER", 64) }? {
            None | Some(0) => Ok(()),
            Some(_) => Err(Failure::usage(
                "Ringfold does not support config.launchCompletionEvent",
            )),
        }
    }
}

/// A pointer from C to an `ncclEncryptionConfig_t` of any version, or null.
#[repr(transparent)]
pub struct EncryptionConfig(*const Versioned);

impl EncryptionConfig {
    /// NCCL refuses a shorter pre-shared key.
    const SHORTEST_KEY: usize = 32;

    pub fn read(&self) -> Outcome<Encryption> {
        const INITIALIZER: &str = "NCCL_ENCRYPTION_CONFIG_INITIALIZER";
        // SAFETY: only C makes one, and every version has the mode here.
        let mode = unsafe { Versioned::field::<c_int>(self.0, INITIALIZER, 16) }?;
        match given("config", mode)? {
            0 => return Ok(Encryption::Off),
            1 => {}
            other => {
                return Err(Failure::argument(format_args!(
                    "config.mode is {other}, not an ncclEncryptionMode_t"
                )));
            }
        }
        // SAFETY: only C makes one, and every version has the key here.
        let key = unsafe { Versioned::field::<*const c_char>(self.0, INITIALIZER, 24) }?;
        let key = given("config.psk", key.filter(|key| !key.is_null()))?;
        // SAFETY: NCCL's contract: the key is a string that ends in a zero. It is copied at once.
        let key = unsafe { CStr::from_ptr(key) }.to_bytes();
        if key.len() < Self::SHORTEST_KEY {
            return Err(Failure::argument(format_args!(
                "config.psk has {} bytes, but needs at least {}",
                key.len(),
                Self::SHORTEST_KEY
            )));
        }
        // Escaping leaves ordinary text as it is, and keeps keys that are not text distinct.
        let token = key.escape_ascii().to_string();
        Ok(Encryption::PreSharedKey(token.as_str().into()))
    }
}
