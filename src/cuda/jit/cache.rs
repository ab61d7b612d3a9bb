//! Compiled kernels, kept in memory and on disk so that each is compiled once.
//!
//! A file is named for the digest of all that went into it, and starts with the digest of that name and
//! its contents. It appears by a rename, so ranks that start together never read half of one.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use sha2::{Digest, Sha256};

use super::nvrtc::{Image, nvrtc};
use crate::cuda::driver::api::lock;
use crate::cuda::layout::SOURCE_HASH;
use crate::os;
use crate::types::error::Result;

type Key = [u8; 32];
type Entry = Arc<OnceLock<Result<Arc<Image>>>>;

/// The image of the program called `name`. Together with the kernels' hash, the name determines the `source`.
pub(crate) fn compile(
    name: &str,
    source: impl FnOnce() -> String,
    options: &[String],
) -> Result<Arc<Image>> {
    static IMAGES: Mutex<BTreeMap<Key, Entry>> = Mutex::new(BTreeMap::new());
    let compiler = nvrtc()?;
    let version = compiler.version;
    let key: Key = Sha256::digest(format!("{version:?} {SOURCE_HASH} {options:?}\n{name}")).into();
    let entry = Arc::clone(lock(&IMAGES).entry(key).or_default());
    let build = || {
        let name: String = key[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        let path =
            os::cuda::private_cache("ringfold/kernels").map(|directory| directory.join(name));
        if let Some(image) = path.as_ref().and_then(|path| read(path, &key)) {
            return Ok(Arc::new(image));
        }
        let image = compiler.compile(&source(), options)?;
        if path.and_then(|path| write(&path, &key, &image)).is_none() {
            tracing::debug!("a compiled kernel could not be kept on disk");
        }
        Ok(Arc::new(image))
    };
    entry.get_or_init(build).clone()
}

fn seal(key: &Key, contents: &[u8]) -> Key {
    Sha256::new()
        .chain_update(key)
        .chain_update(contents)
        .finalize()
        .into()
}

fn read(path: &Path, key: &Key) -> Option<Image> {
    let file = fs::read(path).ok()?;
    let (found, contents) = file.split_first_chunk()?;
    (*found == seal(key, contents)).then(|| postcard::from_bytes(contents).ok())?
}

fn write(path: &Path, key: &Key, image: &Image) -> Option<()> {
    let contents = postcard::to_stdvec(image).ok()?;
    // A write past the process's limit would kill it.
    if (size_of::<Key>() + contents.len()) as u64 > os::file_size_limit() {
        return None;
    }
    let draft = path.with_extension(format!("{:016x}", os::process_tag()));
    let written = fs::write(&draft, [&seal(key, &contents), &contents[..]].concat());
    written
        .and_then(|()| fs::rename(&draft, path))
        .map_err(|_| fs::remove_file(&draft))
        .ok()
}
