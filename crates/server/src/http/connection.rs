//! Accepts connections, drops those that stall, and lets the rest finish when the server stops.
//!
//! `axum::serve` would set no time limit on a request's head or on a write.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Sleep, sleep, timeout};

/// The most bytes of a request's line and headers.
const LARGEST_HEAD: usize = 64 << 10;

/// How long the rest of a refused request is read and thrown away. To close with it unread would reset
/// the connection, and the client might never see the refusal.
const LINGER: Duration = Duration::from_secs(2);

/// How long to wait after accepting fails, as it does when the process has no file descriptor left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

/// Serves until `stop`, and then until every request that has begun is answered.
pub async fn accept(
    listener: TcpListener,
    router: Router,
    client_timeout: Duration,
    stop: impl Future<Output = ()>,
) {
    let (draining, mut stop) = (watch::Sender::new(()), pin!(stop));
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = &mut stop => break,
        };
        match accepted {
            Ok((stream, _)) => {
                drop(tokio::spawn(serve(stream, router.clone(), client_timeout, draining.subscribe())))
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
    drop(listener);
    draining.send_replace(());
    draining.closed().await;
}

async fn serve(
    mut stream: TcpStream,
    router: Router,
    client_timeout: Duration,
    mut draining: watch::Receiver<()>,
) {
    // Without this, a token would wait for the last one to be acknowledged. Failing costs only that.
    let _ = stream.set_nodelay(true);
    let ended = {
        let io = TokioIo::new(WriteTimeout { stream: &mut stream, limit: client_timeout, deadline: None });
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(client_timeout).max_buf_size(LARGEST_HEAD);
        let mut connection = pin!(builder.serve_connection(io, TowerToHyperService::new(router)));
        tokio::select! {
            ended = &mut connection => ended,
            _ = draining.changed() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    };
    drop(draining);
    match ended {
        Ok(()) => drop(timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await),
        Err(error) => tracing::debug!("a connection ended: {error}"),
    }
}

/// A stream whose writes fail when the client has taken nothing for too long.
struct WriteTimeout<'a> {
    stream: &'a mut TcpStream,
    limit: Duration,
    deadline: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for WriteTimeout<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for WriteTimeout<'_> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        if written.is_ready() {
            self.deadline = None;
            return written;
        }
        let limit = self.limit;
        ready!(self.deadline.get_or_insert_with(|| Box::pin(sleep(limit))).as_mut().poll(cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
