//! Frames and heartbeats over one TCP connection for each pair of ranks.
//!
//! A frame is a type, a tag, a little-endian 64-bit length and that many bytes.

use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread::{Builder, JoinHandle};

use crate::Timeouts;
use crate::link::{Frame, Mailbox};

/// The types of frames.
const MESSAGE: u8 = 0;
const HEARTBEAT: u8 = 253;
const FAILURE: u8 = 254;
const GOODBYE: u8 = 255;

/// Heartbeats in the time that a rank may be silent.
const BEATS: u32 = 10;

/// Starts a reader and a writer for each peer's stream. They end once either side has left.
pub(crate) fn serve(
    rank: usize,
    streams: Vec<Option<TcpStream>>,
    timeouts: Timeouts,
) -> io::Result<(Arc<Mailbox>, Vec<JoinHandle<()>>)> {
    let (outboxes, queues): (Vec<_>, Vec<_>) = streams.iter().map(|_| channel()).unzip();
    let mailbox = Arc::new(Mailbox::new(rank, outboxes, timeouts));
    let mut threads = Vec::new();
    for (peer, (stream, queue)) in streams.into_iter().zip(queues).enumerate() {
        let Some(stream) = stream.map(Arc::new) else {
            continue;
        };
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(timeouts.silence))?;
        let (mailbox, incoming) = (mailbox.clone(), stream.clone());
        threads.push(Builder::new().spawn(move || listen(&mailbox, peer, &incoming))?);
        // The reader sees a broken connection too, and reports it.
        threads.push(Builder::new().spawn(move || drop(speak(&stream, &queue, timeouts)))?);
    }
    Ok((mailbox, threads))
}

fn speak(stream: &TcpStream, queue: &Receiver<(usize, Frame)>, limits: Timeouts) -> io::Result<()> {
    let mut out = BufWriter::new(stream);
    loop {
        let (kind, tag, bytes) = match queue.recv_timeout(limits.silence / BEATS) {
            Ok((_, Frame::Message(tag, bytes))) => (MESSAGE, tag, bytes),
            Ok((_, Frame::Failure(rank, reason))) => {
                (FAILURE, 0, format!("{rank} {reason}").into())
            }
            Err(RecvTimeoutError::Timeout) => (HEARTBEAT, 0, Vec::new()),
            Ok((_, Frame::Goodbye)) | Err(_) => (GOODBYE, 0, Vec::new()),
        };
        write_frame(&mut out, [kind, tag], &bytes)?;
        if kind == GOODBYE {
            return Ok(());
        }
    }
}

fn listen(mailbox: &Mailbox, peer: usize, stream: &TcpStream) {
    let Err(error) = deliver(mailbox, peer, stream) else {
        // Answering lets both sides close with nothing unread, which would reset the connection.
        return mailbox.send(peer, Frame::Goodbye);
    };
    let reason = match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => {
            format!("stopped answering for {:?}", mailbox.timeouts.silence)
        }
        ErrorKind::InvalidData => "sent a frame that this release cannot read".into(),
        _ => "died, or its connection broke".into(),
    };
    mailbox.fail(peer, reason);
    let _ = stream.shutdown(Shutdown::Both);
}

fn deliver(mailbox: &Mailbox, peer: usize, stream: &TcpStream) -> io::Result<()> {
    let mut input = BufReader::new(stream);
    loop {
        let frame = match read_frame(&mut input, u64::MAX)? {
            ([HEARTBEAT, _], _) => continue,
            ([GOODBYE, _], _) => break,
            ([FAILURE, _], bytes) => String::from_utf8_lossy(&bytes)
                .split_once(' ')
                .and_then(|(rank, reason)| Some(Frame::Failure(rank.parse().ok()?, reason.into()))),
            ([MESSAGE, tag], bytes) => Some(Frame::Message(tag, bytes)),
            _ => None,
        };
        mailbox.accept(peer, frame.ok_or(ErrorKind::InvalidData)?);
    }
    mailbox.accept(peer, Frame::Goodbye);
    Ok(())
}

pub(super) fn write_frame(out: &mut impl Write, head: [u8; 2], bytes: &[u8]) -> io::Result<()> {
    out.write_all(&head)?;
    out.write_all(&(bytes.len() as u64).to_le_bytes())?;
    out.write_all(bytes)?;
    out.flush()
}

/// The buffer grows as bytes arrive, so a wrong length allocates nothing.
pub(super) fn read_frame(input: &mut impl Read, limit: u64) -> io::Result<([u8; 2], Vec<u8>)> {
    let (mut head, mut len, mut bytes) = ([0; 2], [0; 8], Vec::new());
    input.read_exact(&mut head)?;
    input.read_exact(&mut len)?;
    let len = u64::from_le_bytes(len);
    if len > limit {
        return Err(ErrorKind::InvalidData.into());
    }
    match input.take(len).read_to_end(&mut bytes)? as u64 == len {
        true => Ok((head, bytes)),
        false => Err(ErrorKind::UnexpectedEof.into()),
    }
}
