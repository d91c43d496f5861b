//! The limits that no attribute states, and that only using a resource up can find.

use anyhow::Result;
use az::Az;
use nix::errno::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::conformance::endpoint::{Pair, all_rights, operations};
use crate::conformance::recording::Reply;
use crate::rdma::{Device, Refused, Target, Work};

fn is_out_of_memory(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Refused(_, Errno::ENOMEM)))
}

/// Raises a limit of this process as far as it may, and returns it.
fn raise(resource: Resource) -> Result<u64> {
    let maximum = getrlimit(resource).maximum;
    setrlimit(resource, Rlimit { current: maximum, maximum })?;
    Ok(maximum.unwrap_or(u64::MAX))
}

pub fn contexts(reply: &mut Reply) -> Result<()> {
    /// A context has two descriptors. This leaves some over for the rest of the process.
    const DESCRIPTORS_EACH: u64 = 3;
    const ENOUGH: u64 = 8192;
    let most = ENOUGH.min(raise(Resource::Nofile)? / DESCRIPTORS_EACH);
    let mut open = Vec::new();
    while open.len() < most.az() {
        match Device::open() {
            Ok(device) => open.push(device),
            Err(error) if is_out_of_memory(&error) => {
                reply.answer("card.max_contexts", open.len());
                return Ok(());
            }
            Err(error) => {
                return Err(error.context(format!("context {} could not be opened", open.len() + 1)));
            }
        }
    }
    reply.measure("contexts that were opened without reaching a limit", open.len());
    Ok(())
}

/// Registers the same small pages again and again, so that it needs little memory.
pub fn pages(reply: &mut Reply) -> Result<()> {
    const STEP: usize = 1 << 14;
    let device = Device::open()?;
    let stated = device.attributes()?.max_mr_size;
    let lockable = raise(Resource::Memlock)?;
    // The card would count a transparent huge page as one.
    rustix::thread::disable_transparent_huge_pages(true)?;
    let pd = device.pd()?;
    let page: usize = softefa_os::page::page_size().try_into()?;
    if lockable < stated + (STEP * page) as u64 {
        reply.measure("bytes of RLIMIT_MEMLOCK, which is too low to ask", lockable);
        return Ok(());
    }
    let (mut regions, mut pages) = (vec![pd.region(STEP * page, 0)?], STEP);
    let mut step = STEP;
    while step > 0 && (pages * page) as u64 <= stated {
        match pd.alias(&regions[0], step * page, 0) {
            Ok(region) => {
                regions.push(region);
                pages += step;
            }
            Err(error) if is_out_of_memory(&error) => step /= 2,
            Err(error) => return Err(error),
        }
    }
    reply.answer("card.usable_mr_pages", pages);
    Ok(())
}

pub fn longest_rdma(reply: &mut Reply) -> Result<()> {
    let pair = Pair::open()?;
    let device = &pair.sender.pd.device;
    let length = device.efa.max_rdma_size.saturating_add(1);
    let lockable = raise(Resource::Memlock)?;
    if lockable / 3 < length.into() {
        reply.measure("bytes of RLIMIT_MEMLOCK, which is too low to ask", lockable);
        return Ok(());
    }
    if let Some(work) = operations(device.efa.device_caps).find(|&work| work != Work::Send) {
        let local = pair.sender.pd.region(length as usize, all_rights(device))?;
        let remote = pair.receiver.pd.alias(&local, length as usize, all_rights(device))?;
        let target = Target { rkey: remote.rkey, address: remote.address(), ..pair.target.clone() };
        reply.answer(
            format_args!("a {work} of one byte more than max_rdma_size"),
            pair.sender.attempt(work, local.first(length), &target)?,
        );
    }
    Ok(())
}
