//! Turns away a rank that runs the real NCCL. Otherwise it and rsccl's ranks would wait for each
//! other for ever.
//!
//! Such a rank sends the id's key, the kind of its socket, and a record: its length, the rank, a few
//! more integers, and the address at which it waits for an answer.

use crate::unique_id::{array, socket_address};
use rsccl_os::descriptor;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

const LIMIT: Duration = Duration::from_secs(2);
/// The key and the kind, with which every connection starts.
const GREETING: usize = 12;
const RANK: usize = GREETING + 4;
/// Enough to hold the address, however many integers a release puts before it.
const READ: usize = RANK + 64;

/// Gives `report` the key and a sentence for each that comes with a key that `is_known`.
pub fn serve(listener: &TcpListener, is_known: impl Fn(u64) -> bool, report: impl Fn(u64, &str)) {
    loop {
        let Ok((stream, from)) = listener.accept() else {
            std::thread::sleep(LIMIT);
            continue;
        };
        let Ok(hello) = read_hello(stream) else { continue };
        let key = u64::from_ne_bytes(array(&hello));
        if !is_known(key) {
            continue;
        }
        let (rank, host) = (i32::from_ne_bytes(array(&hello[RANK..])), from.ip());
        let sentence = format!(
            "rank {rank} at {host} runs the real NCCL, and the unique id came from rsccl's library; \
             give every rank the same one"
        );
        report(key, &sentence);
        // It also fails without this, or has been named and can be ended.
        let _ = hang_up_on(from, &hello);
    }
}

fn read_hello(mut stream: TcpStream) -> io::Result<[u8; READ]> {
    let mut hello = [0; READ];
    stream.set_read_timeout(Some(LIMIT))?;
    stream.read_exact(&mut hello)?;
    // Closing with bytes unread would reset the connection under the sender.
    let _ = io::copy(&mut stream.take(1 << 16), &mut io::sink());
    Ok(hello)
}

/// A connection that ends where the answer should be fails the rank's call.
fn hang_up_on(from: SocketAddr, hello: &[u8]) -> io::Result<()> {
    let waits_at = (RANK + 8..READ).step_by(4).find_map(|at| socket_address(&hello[at..]));
    let port = waits_at.ok_or(io::ErrorKind::InvalidData)?.port();
    let address = SocketAddr::new(from.ip(), port);
    descriptor::open(|| TcpStream::connect_timeout(&address, LIMIT))?.write_all(&hello[..GREETING])
}
