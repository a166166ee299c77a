//! Accepting connections: bounded in number and in age, and closed gracefully.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::time::{sleep, timeout};

/// Well under the usual limit of 1,024 open files, which the ledger needs a few of.
const MAX_CONNECTIONS: u32 = 512;
/// Frees the place of a client that asks and never reads, which no other time-out would.
const MAX_AGE: Duration = Duration::from_secs(600);
const MAX_BUFFER_BYTES: usize = 64 << 10;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub(super) struct Connections {
    pub(super) router: Router,
    /// For a request's headers, and for the last answer of a connection that is to close.
    pub(super) patience: Duration,
    /// Its sender is dropped to stop the server.
    pub(super) stop: watch::Receiver<()>,
}

impl Connections {
    /// Returns once the server is stopped and the last connection has closed.
    pub(super) async fn accept(mut self, listener: TcpListener) {
        let places = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
        loop {
            let next = async {
                (
                    Arc::clone(&places).acquire_owned().await,
                    listener.accept().await,
                )
            };
            tokio::select! {
                _ = self.stop.changed() => break,
                (place, accepted) = next => match accepted {
                    Ok((stream, _)) => {
                        let connection = self.clone().serve(stream);
                        tokio::spawn(async move {
                            connection.await;
                            drop(place);
                        });
                    }
                    // Out of file descriptors, say, which passes.
                    Err(_) => sleep(PAUSE_AFTER_ERROR).await,
                },
            }
        }
        drop(listener);
        let _all_closed = places.acquire_many(MAX_CONNECTIONS).await;
    }

    /// A connection's errors are its client's, and concern no one else.
    async fn serve(mut self, stream: TcpStream) {
        let _ = stream.set_nodelay(true);
        let (router, answering) = (TowerToHyperService::new(self.router), &Mutex::new(()));
        let service = service_fn(move |request| {
            let response = router.call(request);
            async move {
                let _answering = answering.lock().await;
                response.await
            }
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(self.patience)
            .max_buf_size(MAX_BUFFER_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        let mut connection = pin!(connection);
        tokio::select! {
            _ = connection.as_mut() => return,
            _ = timeout(MAX_AGE, self.stop.changed()) => {}
        }
        connection.as_mut().graceful_shutdown();
        // Only the client's time is bounded here: a long call may take the guard minutes.
        let client_is_late = async {
            sleep(self.patience).await;
            drop(answering.lock().await);
            sleep(self.patience).await;
        };
        tokio::select! {
            _ = connection => {}
            () = client_is_late => {}
        }
    }
}
