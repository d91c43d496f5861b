//! Serves a hub's metrics over HTTP, on a thread of its own.

use std::convert::Infallible;
use std::net::TcpListener;
use std::time::Duration;
use std::{io, thread};

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use softefa_fabric::control::Client;
use softefa_fabric::topology::FabricDir;
use tokio::task::JoinSet;

use crate::report::metrics;

/// Further callers wait, so that they cannot use up the hub's descriptors.
const MOST_CONNECTIONS: usize = 16;
/// `accept` fails at once while descriptors are short.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);

pub fn start(listener: TcpListener, fabric: FabricDir) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    let serve = move || runtime.block_on(serve(listener, fabric));
    thread::Builder::new().name("softefa-metrics".into()).spawn(serve).map(drop)
}

async fn serve(listener: tokio::net::TcpListener, fabric: FabricDir) {
    let mut connections = JoinSet::new();
    loop {
        if connections.len() == MOST_CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(SHORTAGE_PAUSE).await;
            continue;
        };
        let fabric = fabric.clone();
        let service =
            service_fn(move |request| std::future::ready(Ok::<_, Infallible>(answer(&fabric, &request))));
        connections.spawn(
            http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(socket), service),
        );
    }
}

fn answer(fabric: &FabricDir, request: &Request<Incoming>) -> Response<Full<Bytes>> {
    let read = || metrics::text(&mut Client::connect(fabric)?);
    let (status, text) = match (request.uri().path() == "/metrics").then(read) {
        None => (StatusCode::NOT_FOUND, "softefa serves only /metrics\n".into()),
        Some(Ok(text)) => (StatusCode::OK, text),
        Some(Err(error)) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")),
    };
    let mut response = Response::new(Full::from(text));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(prometheus::TEXT_FORMAT));
    response
}
