"""Prints each event of a trace, as Perfetto's own schema decodes it."""

import sys
from pathlib import Path

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

tracks, open_slices, arrows = {}, {}, {}
for packet in Trace.FromString(Path(sys.argv[1]).read_bytes()).packet:
    if packet.HasField("track_descriptor"):
        track = packet.track_descriptor
        tracks[track.uuid] = f"{tracks[track.parent_uuid]}/{track.name}" if track.parent_uuid else track.name
        continue
    event = packet.track_event
    text = f"{tracks[event.track_uuid]}: {event.name}"
    if event.type == TrackEvent.TYPE_SLICE_BEGIN:
        assert event.track_uuid not in open_slices, "slices overlap"
        open_slices[event.track_uuid] = text, packet.timestamp
    elif event.type == TrackEvent.TYPE_SLICE_END:
        text, start = open_slices.pop(event.track_uuid)
        assert start <= packet.timestamp
        print("slice", text)
    else:
        print("mark", text, *(f"{it.name}={it.string_value}" for it in event.debug_annotations))
    arrows.update(dict.fromkeys(event.flow_ids, text))
    for arrow in event.terminating_flow_ids:
        print("arrow", arrows.pop(arrow), "->", text)
