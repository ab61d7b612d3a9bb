use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use super::*;

const LONG: Duration = Duration::from_secs(10);

#[test]
fn a_segment_sent_through_a_socket_is_the_same_memory() {
    let (near, far) = Socket::pair().unwrap();
    let (ours, segment_handle) = Segment::create_with_handle(5000).unwrap();
    near.write_with_segment(b"x", segment_handle).unwrap();
    wait(&[(far.handle(), Interest::Read)], LONG);
    let theirs =
        Segment::attach(far.read_with_segment(&mut [0]).unwrap().1.unwrap(), 5000).unwrap();
    assert_eq!([ours.len(), theirs.len()], [5000; 2]);
    // SAFETY: both mappings are alive and 5000 bytes long, and only this thread uses them.
    let seen = unsafe {
        ours.as_ptr().add(4999).write_volatile(7);
        [4998, 4999].map(|at| theirs.as_ptr().add(at).read_volatile())
    };
    assert_eq!(seen, [0, 7]);
}

#[test]
fn more_than_a_segment_holds_cannot_be_attached() {
    assert!(Segment::attach(Segment::create_with_handle(5000).unwrap().1, 1 << 20).is_err());
}

#[test]
fn a_waker_is_readable_from_ring_until_clear() {
    let waker = Waker::new().unwrap();
    let sleeps = |timeout| {
        let started = Instant::now();
        wait(&[(waker.handle(), Interest::Read)], timeout);
        started.elapsed() >= timeout / 2
    };
    waker.wake();
    assert!(!sleeps(LONG) && !sleeps(LONG));
    waker.clear();
    assert!(sleeps(Duration::from_millis(20)));
}

fn kind<T>(result: io::Result<T>) -> Result<(), ErrorKind> {
    result.map(drop).map_err(|error| error.kind())
}

#[test]
fn a_local_name_has_one_listener_and_is_free_once_that_closes() {
    let name = getrandom::u64().unwrap();
    let is_absent =
        || kind(Socket::connect_local(name)).is_err_and(|kind| kind != ErrorKind::WouldBlock);
    for _ in 0..2 {
        assert!(is_absent());
        let listener = Listener::local(name).unwrap();
        assert_eq!(kind(Listener::local(name)), Err(ErrorKind::AddrInUse));
        assert_eq!(kind(listener.accept()), Err(ErrorKind::WouldBlock));
        let near = Socket::connect_local(name).unwrap();
        wait(&[(listener.handle(), Interest::Read)], LONG);
        let far = listener.accept().unwrap();
        assert!(
            [near, far]
                .iter()
                .all(|end| end.is_local() && end.is_same_user())
        );
    }
}

#[test]
fn a_thread_can_make_many_connections_to_its_own_listener_before_it_accepts_one() {
    let name = getrandom::u64().unwrap();
    let _listener = Listener::local(name).unwrap();
    let connections = Vec::from_iter((0..40).map(|_| Socket::connect_local(name)));
    assert!(connections.iter().all(Result::is_ok), "{connections:?}");
}

#[test]
fn a_refused_connection_wakes_its_reader_with_the_error() {
    // Bound but not listening, so that no other test can take the port.
    let holder = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    holder
        .bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into())
        .unwrap();
    let held = holder.local_addr().unwrap().as_socket().unwrap();
    // macOS drops what is sent to such a port, and refuses only when nothing is bound.
    let _holder = (!cfg!(target_os = "macos")).then_some(holder);
    let outcome = Socket::connect_tcp(held).and_then(|socket| {
        let mut poller = Poller::new()?;
        poller.watch(socket.handle(), 7)?;
        assert_eq!(poller.wait(LONG)?, [7]);
        socket.read(&mut [0])
    });
    assert_eq!(kind(outcome), Err(ErrorKind::ConnectionRefused));
}

#[test]
fn a_poller_reports_a_hang_up_and_forgets_what_is_closed() {
    let mut poller = Poller::new().unwrap();
    let (near, far) = Socket::pair().unwrap();
    poller.watch(far.handle(), 3).unwrap();
    assert!(poller.wait(Duration::from_millis(5)).unwrap().is_empty());
    drop(near);
    assert_eq!(poller.wait(LONG).unwrap(), [3]);
    assert_eq!(far.read(&mut [0]).unwrap(), 0);
    drop(far);
    // These are likely to get the numbers of the closed ones.
    let (near, far) = Socket::pair().unwrap();
    assert_eq!(
        (near.write(b"x").unwrap(), far.write(b"x").unwrap()),
        (1, 1)
    );
    assert!(poller.wait(Duration::from_millis(20)).unwrap().is_empty());
}
