//! `--trace`: turns the events of a run into a timeline that Perfetto opens.

mod perfetto;

use std::collections::{HashMap, VecDeque};
use std::io::{self, Write};

use az::WrappingAs;
use prost::Message;
use softefa_device_model::abi::{Gid, Operation, QpNumber, Status};
use softefa_device_model::platform::{CardEvent, FetchedRequest};
use softefa_fabric::telemetry::trace::{Event, What};
use softefa_fabric::topology::NodeName;

use self::perfetto::{Trace, TracePacket, TrackDescriptor, TrackEvent};
use super::crashes::signal_name;
use super::findings::{FindingReport, headline};
use super::text::{counted, size};

const COMMANDS: &str = "admin commands";
const MARKS: &str = "rules and findings";

/// Slices on one track must nest, so the outstanding requests of a QP have a *lane* each. Marks are in lane 0.
struct Track {
    node: String,
    name: String,
    lane: usize,
}

#[derive(Default)]
struct Lanes {
    count: usize,
    free: Vec<usize>,
}

struct Process<'a> {
    node: &'a NodeName,
    name: String,
    cards: &'a [Gid],
}

impl Process<'_> {
    fn track(&self, name: impl Into<String>) -> Track {
        Track { node: self.node.to_string(), name: name.into(), lane: 0 }
    }

    fn qp_track(&self, card: usize, qp: QpNumber) -> Track {
        self.track(if self.cards.len() == 1 { qp.to_string() } else { format!("card {card}, {qp}") })
    }
}

/// A request that has not completed.
struct Outstanding {
    lane: usize,
    /// This is `None` for a datagram, which completes before it arrives.
    arrow: Option<u64>,
}

struct Timeline<W> {
    out: W,
    start: u64,
    /// Maps a node, or one of its tracks, to its id.
    uuids: HashMap<(String, Option<(String, usize)>), u64>,
    lanes: HashMap<(Gid, QpNumber), Lanes>,
    outstanding: HashMap<(Gid, QpNumber, u64), Outstanding>,
    /// Holds the arrows that have yet to reach a receive, by what a packet says of its request.
    arrows: HashMap<(Gid, QpNumber, u8), VecDeque<u64>>,
    last_arrow: u64,
}

pub fn write(out: impl Write, events: &[Event], findings: &[FindingReport], dropped: u64) -> io::Result<()> {
    let (uuids, lanes, outstanding, arrows) = Default::default();
    let start = events.first().map_or(0, |it| it.time);
    let mut timeline = Timeline { out, start, uuids, lanes, outstanding, arrows, last_arrow: 0 };
    let mut processes = HashMap::new();
    for Event { time, process, what } in events {
        if let What::Attached { node, program, pid, cards } = what {
            processes.insert(process, Process { node, name: format!("{program} {pid}"), cards });
        }
        let Some(process) = processes.get(process) else { continue };
        let name = match what {
            What::OnCard { card, event, .. } => {
                timeline.add_card_event(*time, process, *card, event)?;
                continue;
            }
            What::Rule(text) => format!("rule {text}"),
            What::Signal(number) => signal_name(*number).into(),
            _ => continue,
        };
        timeline.add(*time, process.track(MARKS), mark(name).with("process", &process.name))?;
    }
    for alike in findings.chunks(1) {
        let FindingReport { severity, kind, node, times, count, .. } = &alike[0];
        for &time in &times[..if *count > 1 { 2 } else { 1 }] {
            let track = Track { node: node.to_string(), name: MARKS.into(), lane: 0 };
            timeline.add(
                time,
                track,
                mark(format!("{severity}[{kind}]")).with("finding", headline(alike)),
            )?;
        }
    }
    if let Some(last) = events.last().filter(|_| dropped > 0) {
        let track = Track { node: "the trace".into(), name: "dropped events".into(), lane: 0 };
        timeline.add(last.time, track, mark(format!("{} did not fit", counted(dropped, "event"))))?;
    }
    Ok(())
}

fn mark(name: String) -> TrackEvent {
    TrackEvent { r#type: TrackEvent::TYPE_INSTANT, name: Some(name), ..TrackEvent::default() }
}

impl<W: Write> Timeline<W> {
    fn emit(&mut self, packet: TracePacket) -> io::Result<()> {
        let packet = Some(TracePacket { trusted_packet_sequence_id: 1, ..packet });
        self.out.write_all(&Trace { packet }.encode_to_vec())
    }

    fn uuid_of(&mut self, node: String, child: Option<(String, usize)>) -> io::Result<u64> {
        let key = (node, child);
        if let Some(&uuid) = self.uuids.get(&key) {
            return Ok(uuid);
        }
        let (name, parent_uuid) = match &key {
            (node, Some((name, _))) => (name.clone(), Some(self.uuid_of(node.clone(), None)?)),
            (node, None) => (node.clone(), None),
        };
        let uuid = self.uuids.len() as u64 + 1;
        self.uuids.insert(key, uuid);
        let track_descriptor = Some(TrackDescriptor { uuid, name, parent_uuid });
        self.emit(TracePacket { track_descriptor, ..TracePacket::default() }).map(|()| uuid)
    }

    fn add(&mut self, time: u64, track: Track, event: TrackEvent) -> io::Result<()> {
        let track_event = Some(TrackEvent {
            track_uuid: self.uuid_of(track.node, Some((track.name, track.lane)))?,
            ..event
        });
        self.emit(TracePacket {
            timestamp: Some(time.saturating_sub(self.start)),
            track_event,
            ..TracePacket::default()
        })
    }

    fn add_card_event(
        &mut self,
        time: u64,
        process: &Process,
        card: usize,
        event: &CardEvent,
    ) -> io::Result<()> {
        let Some(&gid) = process.cards.get(card) else { return Ok(()) };
        let (qp, lane, event) = match *event {
            CardEvent::Command { opcode, has_failed } => {
                let name = if has_failed { format!("{opcode} failed") } else { opcode.to_string() };
                return self.add(
                    time,
                    process.track(COMMANDS),
                    mark(name).with("card", card).with("process", &process.name),
                );
            }
            CardEvent::Fetched(request) => {
                let (lane, event) = self.begin(gid, &request);
                (request.qp, lane, event.with("process", &process.name))
            }
            CardEvent::Retransmitted { qp, ordinal, offset } => {
                let lane = self.outstanding.get(&(gid, qp, ordinal)).map_or(0, |it| it.lane);
                (qp, lane, mark("retransmission".into()).with("request", ordinal).with("offset", offset))
            }
            CardEvent::Completed { qp, ordinal, vendor_err } => {
                let Some(lane) = self.end(gid, qp, ordinal) else { return Ok(()) };
                if let Some(status) = Status::from_repr(vendor_err).filter(|&it| it != Status::Ok) {
                    let track = Track { lane, ..process.qp_track(card, qp) };
                    self.add(time, track, mark(format!("vendor_err {vendor_err}: {status}")))?;
                }
                (qp, lane, TrackEvent { r#type: TrackEvent::TYPE_SLICE_END, ..TrackEvent::default() })
            }
            CardEvent::Served { qp, source, source_qp, ordinal, operation, length } => {
                let arrow = self.arrows.get_mut(&(source, source_qp, ordinal)).and_then(VecDeque::pop_front);
                let verb = match operation {
                    Operation::Send => "received",
                    Operation::Read => "was read",
                    Operation::Write => "was written",
                };
                let event = mark(format!("{verb}: {}", size(length.into()))).with("from", source_qp);
                (qp, 0, TrackEvent { terminating_flow_ids: arrow.into_iter().collect(), ..event })
            }
        };
        self.add(time, Track { lane, ..process.qp_track(card, qp) }, event)
    }

    /// Returns the request's lane, and the start of its slice.
    fn begin(&mut self, gid: Gid, request: &FetchedRequest) -> (usize, TrackEvent) {
        let FetchedRequest { qp, ordinal, wr_id, operation, length, peer_qp, is_datagram, .. } = *request;
        let lanes = self.lanes.entry((gid, qp)).or_default();
        let lane = lanes.free.pop().unwrap_or_else(|| {
            lanes.count += 1;
            lanes.count
        });
        self.last_arrow += 1;
        let arrows = self.arrows.entry((gid, qp, ordinal.wrapping_as())).or_default();
        if is_datagram {
            // An earlier one that is still here was lost.
            arrows.clear();
        }
        arrows.push_back(self.last_arrow);
        self.outstanding.insert(
            (gid, qp, ordinal),
            Outstanding { lane, arrow: (!is_datagram).then_some(self.last_arrow) },
        );
        let name = operation.map_or("other request".into(), |it| format!("{it} {}", size(length.into())));
        let event = TrackEvent {
            r#type: TrackEvent::TYPE_SLICE_BEGIN,
            flow_ids: vec![self.last_arrow],
            ..mark(name)
        };
        let event = event.with("request", ordinal).with("to", peer_qp);
        (lane, wr_id.into_iter().fold(event, |event, id| event.with("wr_id", id)))
    }

    /// Returns the lane that the request has had.
    fn end(&mut self, gid: Gid, qp: QpNumber, ordinal: u64) -> Option<usize> {
        let Outstanding { lane, arrow } = self.outstanding.remove(&(gid, qp, ordinal))?;
        self.lanes.get_mut(&(gid, qp))?.free.push(lane);
        self.arrows.get_mut(&(gid, qp, ordinal.wrapping_as()))?.retain(|&it| Some(it) != arrow);
        Some(lane)
    }
}
