//! Events, each of which marks a point on a stream.

use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::sync::Mutex;
use std::time::Instant;

use softefa_os::sync::locked;

use super::Out;
use super::kernel::check_launches;
use super::stream::StreamHandle;
use crate::abi::{CU_EVENT_DISABLE_TIMING, CU_EVENT_INTERPROCESS, IpcMemHandle};
use crate::context::Context;
use crate::status::{Error, Result, require, require_or};
use crate::stream::{self, Point};

#[derive(Clone, Default)]
struct Event {
    flags: c_uint,
    point: Point,
    recorded_at: Option<Instant>,
}

/// A `CUevent`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
struct EventHandle(usize);

struct Events {
    last: usize,
    by_handle: BTreeMap<EventHandle, Event>,
}

static EVENTS: Mutex<Events> = Mutex::new(Events { last: 0, by_handle: BTreeMap::new() });

impl EventHandle {
    fn create(flags: c_uint) -> Result<Self> {
        Context::current()?;
        require(flags & CU_EVENT_INTERPROCESS == 0 || flags & CU_EVENT_DISABLE_TIMING != 0)?;
        let Events { last, by_handle } = &mut *locked(&EVENTS);
        *last += 1;
        by_handle.insert(Self(*last), Event { flags, ..Event::default() });
        Ok(Self(*last))
    }

    fn get(self) -> Result<Event> {
        crate::device::initialized()?;
        locked(&EVENTS).by_handle.get(&self).cloned().ok_or(Error::InvalidHandle)
    }

    fn time(self) -> Result<Instant> {
        let Event { flags, point, recorded_at } = self.get()?;
        let time =
            recorded_at.filter(|_| flags & CU_EVENT_DISABLE_TIMING == 0).ok_or(Error::InvalidHandle)?;
        require_or(stream::has_passed(&point), Error::NotReady).map(|()| time)
    }
}

api!(
    #[aliases(cudaEventCreateWithFlags)]
    fn cuEventCreate(event: Out<EventHandle>, flags: c_uint) -> Result {
        event.set_with(|| EventHandle::create(flags))
    }

    fn cudaEventCreate(event: Out<EventHandle>) -> Result {
        event.set_with(|| EventHandle::create(0))
    }

    #[aliases(cudaEventDestroy)]
    fn cuEventDestroy_v2(event: EventHandle) -> Result {
        locked(&EVENTS).by_handle.remove(&event).map(drop).ok_or(Error::InvalidHandle)
    }

    #[aliases(
        cuEventRecordWithFlags,
        cudaEventRecord,
        cudaEventRecordWithFlags,
        cuEventRecord_ptsz,
        cuEventRecordWithFlags_ptsz,
        cudaEventRecord_ptsz,
        cudaEventRecordWithFlags_ptsz
    )]
    fn cuEventRecord(event: EventHandle, stream: StreamHandle) -> Result {
        let (flags, point) = (event.get()?.flags, stream::mark(stream.get()?));
        // Another process cannot make this one finish its work, so such an event has always passed.
        if flags & CU_EVENT_INTERPROCESS != 0 {
            stream::finish_before(&point)?;
        }
        locked(&EVENTS).by_handle.insert(event, Event { flags, point, recorded_at: Some(Instant::now()) });
        Ok(())
    }

    #[aliases(cuEventQuery, cudaEventSynchronize, cudaEventQuery)]
    fn cuEventSynchronize(event: EventHandle) -> Result {
        check_launches().and_then(|()| stream::finish_before(&event.get()?.point))
    }

    #[aliases(cudaStreamWaitEvent, cuStreamWaitEvent_ptsz, cudaStreamWaitEvent_ptsz)]
    fn cuStreamWaitEvent(stream: StreamHandle, event: EventHandle) -> Result {
        stream::wait_for(stream.get()?, &event.get()?.point);
        Ok(())
    }

    #[aliases(cuEventElapsedTime_v2, cudaEventElapsedTime, cudaEventElapsedTime_v2)]
    fn cuEventElapsedTime(milliseconds: Out<f32>, start: EventHandle, end: EventHandle) -> Result {
        let (start, end) = (start.time()?, end.time()?);
        milliseconds.set(1000.0 * ((end - start).as_secs_f32() - (start - end).as_secs_f32()))
    }

    /// A `CUipcEventHandle` is as large as a handle of memory.
    #[aliases(cudaIpcGetEventHandle)]
    fn cuIpcGetEventHandle(handle: Out<IpcMemHandle>, event: EventHandle) -> Result {
        require(event.get()?.flags & CU_EVENT_INTERPROCESS != 0)?;
        handle.set(IpcMemHandle::default())
    }

    #[aliases(cudaIpcOpenEventHandle)]
    fn cuIpcOpenEventHandle(event: Out<EventHandle>) -> Result {
        event.set_with(|| EventHandle::create(CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING))
    }
);
