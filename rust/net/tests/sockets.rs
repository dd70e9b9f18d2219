use rsccl_net::{Claim, Handshake, Listener, Stream, connect, hint_master};
use std::io::Read;
use std::time::{Duration, Instant};

fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(10);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn connected() -> (Stream, Stream) {
    hint_master("127.0.0.1");
    let listener = Listener::bind().unwrap();
    let dialed = connect(&listener.endpoint()).unwrap();
    (dialed, eventually(|| listener.accept().unwrap()))
}

#[test]
fn a_handshake_runs_on_fresh_sockets() {
    let (dialed, accepted) = connected();
    let claim = Claim { group: 1, from: 2, to: 3 };
    let (mut dialer, mut acceptor) = (Handshake::dial(claim, &[7; 32]), Handshake::accept());
    let proved = eventually(|| {
        dialer.advance(&*dialed, |_| None).unwrap();
        acceptor.advance(&*accepted, |_| Some([7; 32])).unwrap()
    });
    assert_eq!(proved, claim);
}

#[test]
fn a_forked_child_does_not_keep_a_connection_open() {
    let (dialed, mut accepted) = connected();
    // SAFETY: the child only sleeps and exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: both calls are async-signal-safe.
        unsafe {
            libc::sleep(20);
            libc::_exit(0);
        }
    }
    drop(dialed);
    assert_eq!(eventually(|| accepted.read(&mut [0]).ok()), 0);
    // SAFETY: the child is ours and has not been reaped.
    unsafe {
        libc::kill(child, libc::SIGKILL);
        libc::waitpid(child, std::ptr::null_mut(), 0);
    }
}
