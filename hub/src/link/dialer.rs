//! Makes and accepts connections. Each attempt has a thread, since name look-ups and handshakes block.

use std::collections::VecDeque;
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use softefa_fabric::topology::{HostId, MAX_HOSTS};
use softefa_os::stderr::say;

use super::LinkError;
use super::handshake::{Authenticated, Side, authenticate};
use super::targets::Targets;
use crate::config::Links;
use crate::config::key::SharedKey;
use crate::state::PollWaker;

const THREAD: &str = "softefa-greet";
const CONNECT_LIMIT: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
const LOOK_UP_INTERVAL: Duration = Duration::from_secs(2);
/// Callers beyond this many wait in the kernel's queue.
const MOST_HANDSHAKES: usize = 2 * MAX_HOSTS;

#[derive(Clone)]
enum Attempt {
    Target(Vec<SocketAddr>),
    Caller(String),
}

pub(crate) struct Dialer {
    pub listener: Option<TcpListener>,
    pub targets: Targets,
    /// Each name has the time of its next look-up, unless one is under way or it is a plain address.
    names: Vec<(String, Option<Instant>)>,
    look_ups: (Sender<LookUp>, Receiver<LookUp>),
    key: SharedKey,
    own: HostId,
    waker: Arc<PollWaker>,
    outcomes: (Sender<Outcome>, Receiver<Outcome>),
    under_way: usize,
    /// A caller that was refused calls again and again.
    refusals_said: VecDeque<String>,
}

type LookUp = (usize, io::Result<Vec<SocketAddr>>);
type Outcome = (Attempt, Result<Authenticated, LinkError>);

fn connect(sockets: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in sockets {
        result = result.or_else(|_| TcpStream::connect_timeout(address, CONNECT_LIMIT));
    }
    result
}

impl Dialer {
    pub fn new(links: &Links, own: HostId, waker: Arc<PollWaker>) -> io::Result<Self> {
        let listener = links.listener.as_ref().map(TcpListener::try_clone).transpose()?;
        listener.iter().try_for_each(|it| it.set_nonblocking(true))?;
        Ok(Self {
            listener,
            targets: Targets::new(&links.peers),
            names: links.peers.iter().map(|name| (name.clone(), Some(Instant::now()))).collect(),
            look_ups: mpsc::channel(),
            key: links.key.clone(),
            own,
            waker,
            outcomes: mpsc::channel(),
            under_way: 0,
            refusals_said: VecDeque::new(),
        })
    }

    fn follow_names(&mut self) {
        for (index, found) in self.look_ups.1.try_iter() {
            let (name, due) = &mut self.names[index];
            let interval = if found.is_ok() { LOOK_UP_INTERVAL } else { RETRY_INTERVAL };
            *due = name.parse::<SocketAddr>().is_err().then(|| Instant::now() + interval);
            self.targets.follow(name, found);
        }
        for (index, (name, due)) in self.names.iter_mut().enumerate() {
            if due.take_if(|due| *due <= Instant::now()).is_some() {
                let (name, look_ups, waker) = (name.clone(), self.look_ups.0.clone(), self.waker.clone());
                let spawned = thread::Builder::new().name(THREAD.into()).spawn(move || {
                    let _ = look_ups.send((index, name.to_socket_addrs().map(Iterator::collect)));
                    waker.wake();
                });
                *due = spawned.is_err().then(|| Instant::now() + RETRY_INTERVAL);
            }
        }
    }

    pub fn start_attempts(&mut self, is_connected: impl Fn(HostId) -> bool) {
        self.follow_names();
        for index in 0..self.targets.list.len() {
            let target = &mut self.targets.list[index];
            let is_needed = !target.sockets.is_empty()
                && target.host.is_none_or(|host| host != self.own && !is_connected(host));
            if target.next_attempt.take_if(|due| is_needed && *due <= Instant::now()).is_some() {
                let sockets = target.sockets.clone();
                self.start(Attempt::Target(sockets.clone()), Side::Caller, move || connect(&sockets));
            }
        }
        while self.under_way < MOST_HANDSHAKES
            && let Some(Ok((socket, address))) = self.listener.as_ref().map(TcpListener::accept)
        {
            self.start(Attempt::Caller(address.ip().to_canonical().to_string()), Side::Listener, || {
                Ok(socket)
            });
        }
    }

    fn start(
        &mut self,
        attempt: Attempt,
        side: Side,
        open: impl FnOnce() -> io::Result<TcpStream> + Send + 'static,
    ) {
        let (key, own, waker) = (self.key.clone(), self.own, self.waker.clone());
        let (outcomes, its_attempt) = (self.outcomes.0.clone(), attempt.clone());
        let spawned = thread::Builder::new().name(THREAD.into()).spawn(move || {
            let authenticated =
                open().map_err(LinkError::Io).and_then(|socket| authenticate(socket, side, &key, own));
            let _ = outcomes.send((its_attempt, authenticated));
            waker.wake();
        });
        self.under_way += 1;
        if let Err(error) = spawned {
            let _ = self.outcomes.0.send((attempt, Err(LinkError::Io(error))));
        }
    }

    /// Returns the next new connection, with this host's side in it and the other's address.
    pub fn next_authenticated(&mut self) -> Option<(Authenticated, Side, String)> {
        loop {
            let (attempt, authenticated) = self.outcomes.1.try_recv().ok()?;
            self.under_way -= 1;
            match (attempt, authenticated) {
                (Attempt::Target(sockets), authenticated) => {
                    let mut called = self.targets.list.iter_mut().filter(|it| it.next_attempt.is_none());
                    // Its name may have stopped standing for it meanwhile.
                    let Some(target) = called.find(|it| it.sockets == sockets) else { continue };
                    target.next_attempt = Some(Instant::now() + RETRY_INTERVAL);
                    match authenticated {
                        Ok(authenticated) => {
                            target.host = Some(authenticated.host);
                            return Some((authenticated, Side::Caller, target.address.clone()));
                        }
                        Err(error) => target.problem = error.to_string(),
                    }
                }
                (Attempt::Caller(address), Ok(authenticated)) => {
                    return Some((authenticated, Side::Listener, address));
                }
                // This may be only a probe of whether the port is open.
                (Attempt::Caller(_), Err(LinkError::Closed)) => {}
                (Attempt::Caller(address), Err(error)) => {
                    self.say_once(format!("refused {address}: {error}"))
                }
            }
        }
    }

    fn say_once(&mut self, line: String) {
        if !self.refusals_said.contains(&line) {
            say(&line);
            self.refusals_said.truncate(MAX_HOSTS);
            self.refusals_said.push_front(line);
        }
    }
}
