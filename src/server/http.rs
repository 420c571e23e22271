//! The thread that serves HTTP. It sees no message traffic, and yields to a busy shard on its core.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use arc_swap::ArcSwap;
use axum::Router;
use futures_util::TryFutureExt;
use hyper::{
    body::Body,
    header::{CONNECTION, HeaderValue},
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use shardmq_shards::{Mesh, give_way_to_shards};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{Semaphore, oneshot},
};
use tokio_rustls::TlsAcceptor;
use tower_http::normalize_path::NormalizePath;

use super::{
    Certificates, Clock, DataDir, FdBudget, Proxies, ShardInput, catalog_writer,
    cluster::{Packets, send_packets},
    host,
    http_admission::{Admission, CountedReader, Permit},
    logins::{self, ReplyTo},
    proxy_protocol::{HeaderReader, MISSED_HEADER},
    send_batches,
};
use crate::{
    admin::{self, AuditTrail, Handles, Node, OnLogin, Operator, Peer, ShardTask, SyncTimes, Usage},
    catalog::Catalog,
    mail::{Credentials, Outbox, Peers},
    model::{BootTime, NodeId, ShardId, Timestamp},
    protocol::amqp091::{HANDSHAKE_TIME_LIMIT, LoginBudget},
};

const NICENESS: i32 = 5;
/// This limit is for each listener. Further connections wait in the kernel's backlog.
const CONNECTIONS_MAX: usize = 1024;
/// This bounds the TLS handshake and the wait for a request's head, and so also how long a connection may idle.
const SILENCE_MAX: Duration = Duration::from_secs(60);
const HEAD_SIZE_MAX: usize = 64 << 10;
/// This is one TLS record. More would only take memory, because the socket has a buffer too.
const TLS_OUTPUT_MAX: usize = 16 << 10;
const RETRY_DELAY: Duration = Duration::from_millis(50);
const ROOM_DELAY: Duration = Duration::from_millis(5);

/// Serves until it is dropped, which must be before the shards stop.
pub(super) struct Http {
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

pub(super) struct HttpHandles {
    pub(super) audit: Arc<AuditTrail>,
    pub(super) clock: Clock,
    pub(super) catalog: Arc<ArcSwap<Catalog>>,
    pub(super) catalog_requests: catalog_writer::Sender,
    pub(super) logins: logins::Sender,
    pub(super) mesh: Mesh<ShardInput>,
    pub(super) folder: Arc<DataDir>,
    pub(super) sync_times: Vec<Arc<Mutex<SyncTimes>>>,
    pub(super) fd_budget: Arc<FdBudget>,
    pub(super) certificates: Option<Arc<Certificates>>,
    pub(super) network: Packets,
    /// This is the id of the catalog's leader, or 0 if there is none.
    pub(super) catalog_leader: Arc<AtomicU8>,
}

impl Http {
    /// Each listener comes with whether it is for TLS.
    pub(super) fn spawn(
        listeners: Vec<(TcpListener, bool)>,
        proxies: Proxies,
        node: Node,
        handles: HttpHandles,
        mail: flume::Receiver<ShardInput>,
    ) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(4)
            .thread_name("http-work")
            .build()?;
        let (certificates, fd_budget) = (handles.certificates.clone(), handles.fd_budget.clone());
        let admission = Arc::new(Admission::new(LoginBudget::new(node.memory_limit)));
        let operator = Arc::new(Operator::new(node, handles));
        let (stop, stopped) = oneshot::channel();
        let adopt = |(listener, tls): (TcpListener, bool)| {
            let _inside = runtime.enter();
            listener.set_nonblocking(true)?;
            Ok((tokio::net::TcpListener::from_std(listener)?, certificates.clone().filter(|_| tls)))
        };
        let listeners = listeners.into_iter().map(adopt).collect::<io::Result<Vec<_>>>()?;
        let thread = thread::Builder::new().name("http".into()).spawn(move || {
            give_way_to_shards(NICENESS);
            let service = admin::service(operator.clone());
            if !listeners.is_empty() {
                runtime.spawn(operator.clone().keep_history());
            }
            for (listener, certificates) in listeners {
                runtime.spawn(accept(
                    listener,
                    certificates,
                    proxies.clone(),
                    fd_budget.clone(),
                    admission.clone(),
                    service.clone(),
                ));
            }
            runtime.spawn(operator.clone().run_audit_trail());
            runtime.spawn(async move {
                while let Ok(input) = mail.recv_async().await {
                    match input {
                        ShardInput::Batch(batch) => operator.receive(*batch),
                        ShardInput::Peer(event) => operator.handle_peer_event(event),
                        _ => {}
                    }
                }
            });
            let _ = runtime.block_on(stopped);
        })?;
        Ok(Self { running: Some((stop, thread)) })
    }
}

impl Drop for Http {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            thread.join().expect("the thread for HTTP does not panic");
        }
    }
}

async fn accept(
    listener: tokio::net::TcpListener,
    certificates: Option<Arc<Certificates>>,
    proxies: Proxies,
    fd_budget: Arc<FdBudget>,
    admission: Arc<Admission>,
    service: NormalizePath<Router>,
) {
    let places = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    loop {
        let Ok((mut stream, mut peer)) = listener.accept().await else {
            tokio::time::sleep(RETRY_DELAY).await;
            continue;
        };
        let take_room = || {
            let place = places.clone().try_acquire_owned().ok()?;
            let memory = admission.take_memory(certificates.is_some())?;
            let descriptor = fd_budget.admit_http()?;
            Some((place, memory, descriptor))
        };
        let (place, memory, descriptor) = loop {
            if let Some(room) = take_room() {
                break room;
            }
            admission.drop_slow();
            tokio::time::sleep(ROOM_DELAY).await;
        };
        let (permit, evicted) = admission.admit(memory);
        let (tls, service) = (certificates.as_deref().map(|it| TlsAcceptor::from(it.current())), service.clone());
        let is_proxy = proxies.includes(peer);
        tokio::spawn(async move {
            tokio::select! {
                biased;
                Ok(cause) = evicted => tracing::warn!(%peer, cause, "closing HTTP connection"),
                () = async {
                    if is_proxy {
                        let Some(client) = read_client(&mut stream, peer).await else { return };
                        peer = client;
                    }
                    connect(stream, peer, tls, Arc::new(permit), service).await;
                } => {}
            }
            drop((place, descriptor));
        });
    }
}

/// Returns the address of the client that a proxy relays, or `None` if the connection must end.
async fn read_client(stream: &mut tokio::net::TcpStream, proxy: SocketAddr) -> Option<SocketAddr> {
    let cause = match tokio::time::timeout(HANDSHAKE_TIME_LIMIT, HeaderReader::default().read(stream)).await {
        Ok(Ok(header)) => return header.map(|header| header.client(proxy)),
        Ok(Err(error)) => format!("{error:#}"),
        Err(_) => MISSED_HEADER.into(),
    };
    tracing::warn!(peer = %proxy, cause, "closing HTTP connection");
    None
}

async fn connect(
    stream: tokio::net::TcpStream,
    peer: SocketAddr,
    tls: Option<TlsAcceptor>,
    permit: Arc<Permit>,
    service: NormalizePath<Router>,
) {
    let _ = stream.set_nodelay(true);
    let (reader, writer) = stream.into_split();
    let stream = tokio::io::join(CountedReader::new(reader, permit.clone()), writer);
    let Some(tls) = tls else { return serve(stream, Peer(peer), permit, service).await };
    let accepted = tls.accept_with(stream, |tls| tls.set_buffer_limit(Some(TLS_OUTPUT_MAX)));
    if let Ok(Ok(stream)) = tokio::time::timeout(SILENCE_MAX, accepted).await {
        serve(stream, Peer(peer), permit, service).await;
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: Peer,
    permit: Arc<Permit>,
    service: NormalizePath<Router>,
) {
    let of_login = permit.clone();
    let on_login = OnLogin(Arc::new(move || of_login.release()));
    let service = TowerToHyperService::new(service);
    let service = service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(peer);
        request.extensions_mut().insert(on_login.clone());
        let (has_body, permit) = (!request.body().is_end_stream(), permit.clone());
        service.call(request).map_ok(move |mut response| {
            permit.note_response();
            // A refusal may leave the body unread. hyper then closes the connection, but would not tell the client.
            if has_body && !response.status().is_success() {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            response
        })
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(SILENCE_MAX).max_buf_size(HEAD_SIZE_MAX);
    if let Err(error) = builder.serve_connection(TokioIo::new(stream), service).await {
        tracing::debug!(peer = %peer.0, %error, "HTTP connection ended");
    }
}

impl Handles for HttpHandles {
    fn now(&self) -> Timestamp {
        self.clock.now()
    }

    fn boot_time(&self) -> BootTime {
        super::boot_clock::now()
    }

    fn catalog(&self) -> Arc<Catalog> {
        self.catalog.load_full()
    }

    fn audit(&self) -> &Arc<AuditTrail> {
        &self.audit
    }

    fn send(&self, outbox: &mut Outbox) {
        send_batches(outbox, &self.mesh);
        catalog_writer::send_requests(outbox, &self.catalog_requests);
    }

    fn check_password(&self, credentials: Credentials) -> oneshot::Receiver<bool> {
        let (reply, replied) = oneshot::channel();
        let request = logins::Request { credentials, reply_to: ReplyTo::Http(reply) };
        self.logins.send(request).expect("the thread for logins outlives those that write to it");
        replied
    }

    fn send_packets(&self, peers: &mut Peers) {
        send_packets(peers, &self.network);
    }

    fn catalog_leader(&self) -> Option<NodeId> {
        Some(self.catalog_leader.load(Relaxed)).filter(|node| *node != 0)
    }

    fn run_on_shard(&self, shard: ShardId, task: ShardTask) {
        self.mesh.send(shard.into(), ShardInput::ShardTask(task));
    }

    fn usage(&self) -> Usage {
        host::usage(self.folder.last_free_space(), self.fd_budget.is_open())
    }

    fn sync_times(&self, shard: ShardId) -> SyncTimes {
        self.sync_times[usize::from(shard)].lock().map(|times| *times).unwrap_or_default()
    }

    fn certificate_expiry(&self) -> Option<Timestamp> {
        Some(self.certificates.as_ref()?.expiry()?.shifted(-self.clock.offset_at(self.now())))
    }
}
