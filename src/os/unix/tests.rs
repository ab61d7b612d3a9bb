use std::io::{ErrorKind, IoSlice};
use std::time::Duration;

use super::*;
use crate::os::Interest;

const LONG: Duration = Duration::from_secs(10);

#[test]
fn a_forked_child_neither_holds_a_connection_open_nor_closes_it() {
    let (near, far) = Socket::tcp_pair().unwrap();
    let (kept, kept_far) = Socket::pair().unwrap();
    let (mut report, reporter) = std::io::pipe().unwrap();
    let parent = process_tag();
    // SAFETY: the child uses only values of its own and the C library's fork-safe allocator, and never returns.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let is_cut_off = kept.write(b"child").is_err() && process_tag() != parent;
        drop(kept);
        let _ = rustix::io::write(&reporter, &[is_cut_off.into()]);
        std::thread::sleep(2 * LONG);
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(0) };
    }
    let mut is_cut_off = [0];
    std::io::Read::read_exact(&mut report, &mut is_cut_off).unwrap();
    drop(near);
    wait(&[(far.handle(), Interest::Read)], LONG);
    let end = far.read(&mut [0]).map_err(|error| error.kind());
    // SAFETY: `child` is our own child, not yet reaped, and a null status is allowed.
    unsafe {
        (
            libc::kill(child, libc::SIGKILL),
            libc::waitpid(child, std::ptr::null_mut(), 0),
        )
    };
    assert_eq!((is_cut_off, end), ([1], Ok::<_, ErrorKind>(0)));
    assert_eq!(
        kept.write_vectored(&[IoSlice::new(b"a"), IoSlice::new(b"b")])
            .unwrap(),
        2
    );
    assert_eq!(kept_far.read(&mut [0; 16]).unwrap(), 2);
}
