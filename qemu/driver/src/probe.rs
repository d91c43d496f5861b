//! What a card must do with the commands that Linux's driver never sends.

use anyhow::{Context, Result, ensure};
use az::{Az, WrappingAs};
use softefa_device_model::abi::admin::{
    AdminApi, AdminStatus, AenqGroup, AqCommonDesc, Chunk, CtrlBuffInfo, Feature, Opcode,
    PAGES_PER_LIST_PAGE, RegMrResp, StatsType,
};
use softefa_device_model::abi::io::{FAST_INV, FAST_REG, FastMrRegReq};
use softefa_device_model::abi::regs::Register;
use softefa_device_model::abi::{Access, Key, Operation, QpEvents, QpState, Status, admin};
use vfio_bindings::bindings::vfio::VFIO_PCI_CONFIG_REGION_INDEX as CONFIG;
use zerocopy::IntoBytes;

use crate::endpoint::{DEPTH, EVENT_VECTOR};
use crate::platform::{PAGE, wait_until};
use crate::{DMA_BASE, DMA_BYTES, Driver, Endpoint, Platform};

type Check = fn(&mut Driver) -> Result<()>;

const CHECKS: [(&str, Check); 10] = [
    ("a message arrives, with its 64-bit id and its statistics", message),
    ("an armed CQ interrupts through its event queue", event),
    ("keep-alives come once they are asked for", keep_alive),
    ("inline, direct and chained page lists are followed", page_lists),
    ("bad page lists are refused", bad_page_lists),
    ("malformed commands are refused", malformed_commands),
    ("fast regions are registered and invalidated", fast_mrs),
    ("event counters count until they are detached", event_counters),
    ("a doorbell past the ring stops the queue pair", doorbell_past_the_ring),
    ("a function-level reset destroys everything", function_level_reset),
];

/// Runs each check after a reset, and gives its name to `passed` if it passes.
pub fn run(platform: &Platform, passed: impl Fn(&str)) -> Result<()> {
    for (name, check) in CHECKS {
        check(&mut Driver::start(platform)?).context(name)?;
        passed(name);
    }
    Ok(())
}

macro_rules! expect {
    ($actual:expr, $expected:expr) => {
        let (actual, expected) = ($actual, $expected);
        ensure!(actual == expected, "{} is {actual:?}, not {expected:?}", stringify!($actual));
    };
}

const IOVA: u64 = 0x7000_0000_0000;
const UNMAPPED: u64 = DMA_BASE + DMA_BYTES;
const WORD: u64 = 0x0123_4567_89ab_cdef;

fn ready<'a>(driver: &mut Driver<'a>) -> Result<Endpoint<'a>> {
    Endpoint::create(driver)?.make_ready(driver)
}

fn status(endpoint: &mut Endpoint) -> Result<Status> {
    Status::from_repr(endpoint.next_completion()?.status).context("unknown status")
}

/// Reads a word by RDMA.
fn fetch(
    platform: &Platform,
    endpoint: &mut Endpoint,
    key: Key,
    address: u64,
) -> Result<Result<u64, Status>> {
    let page = platform.page();
    let buffers = [Endpoint::buffer(key, address, 8), Endpoint::buffer(endpoint.key, page, 8)];
    endpoint.post(Operation::Read as u8, 0, buffers.as_bytes());
    Ok(match status(endpoint)? {
        Status::Ok => Ok(platform.load(page)),
        status => Err(status),
    })
}

fn page_with(platform: &Platform, contents: &[u8]) -> u64 {
    let page = platform.page();
    platform.store(page, contents);
    page
}

fn message(driver: &mut Driver) -> Result<()> {
    let (mut endpoint, platform) = (ready(driver)?, driver.platform);
    let sent = |driver: &mut Driver| {
        let command = admin::AqGetStatsCmd { r#type: StatsType::Messages as u8, ..Default::default() };
        driver.command::<[u64; 2]>(Opcode::GetStats, command)
    };
    let ([bytes, requests], rounds) = (sent(driver)?, u64::from(DEPTH) + 1);
    for round in 0..rounds {
        let (from, to, id) = (page_with(platform, round.as_bytes()), platform.page(), WORD + round);
        endpoint.post_receive(to);
        endpoint.post(Operation::Send as u8, id, Endpoint::buffer(endpoint.key, from, 8).as_bytes());
        let [receive, send] = [endpoint.next_completion()?, endpoint.next_completion()?];
        expect!(
            (receive.status, send.status, receive.length.get(), platform.load::<u64>(to)),
            (0, 0, 8, round)
        );
        expect!([send.req_id, send.length, send.ah, send.src_qp_num].as_bytes().to_vec(), id.as_bytes());
    }
    expect!(sent(driver)?, [bytes + 8 * rounds, requests + rounds]);
    Ok(())
}

fn event(driver: &mut Driver) -> Result<()> {
    let (mut endpoint, platform) = (ready(driver)?, driver.platform);
    let key = endpoint.key;
    fetch(platform, &mut endpoint, key, DMA_BASE)?.ok();
    expect!(platform.load::<u32>(endpoint.events), 0);
    endpoint.arm();
    fetch(platform, &mut endpoint, key, DMA_BASE)?.ok();
    platform.await_interrupt(EVENT_VECTOR)?;
    let event: admin::Eqe = platform.load(endpoint.events);
    expect!((event.common, event.cqn), (admin::Eqe::PHASE, endpoint.cq.cq_idx));
    Ok(())
}

fn keep_alive(driver: &mut Driver) -> Result<()> {
    expect!(driver.platform.load::<u64>(driver.aenq), 0);
    let aenq = admin::FeatureAenqDesc { supported_groups: 0, enabled_groups: AenqGroup::KeepAlive.bit() };
    let command = admin::FeatureCmd { feature_id: Feature::AenqConfig as u8, aenq, ..Default::default() };
    driver.command::<()>(Opcode::SetFeature, command)?;
    let first = driver
        .platform
        .await_entry("keep-alive", driver.aenq, |it: admin::AenqEntry| it.flags == admin::AenqEntry::PHASE)?;
    expect!(first.group, AenqGroup::KeepAlive as u16);
    Ok(())
}

fn reg_mr(endpoint: &Endpoint, page_count: u64, list: &[u8]) -> admin::RegMrCmd {
    let mut pbl = [0; 4];
    pbl.as_mut_bytes()[..list.len()].copy_from_slice(list);
    admin::RegMrCmd {
        pd: endpoint.pd,
        pbl,
        mr_length: page_count * PAGE,
        flags: PAGE.ilog2().az(),
        permissions: Access::REMOTE_READ.bits(),
        iova: IOVA,
        ..Default::default()
    }
}

const DIRECT: u8 = AqCommonDesc::CTRL_DATA;
const CHAINED: u8 = DIRECT | AqCommonDesc::CTRL_DATA_INDIRECT;

fn buffer(address: u64, length: usize) -> Vec<u8> {
    CtrlBuffInfo { length: length.az(), address }.as_bytes().into()
}

/// In each MR all pages but the last are one and the same.
fn page_lists(driver: &mut Driver) -> Result<()> {
    let (mut endpoint, platform) = (ready(driver)?, driver.platform);
    let (filler, last) = (page_with(platform, 1u64.as_bytes()), page_with(platform, WORD.as_bytes()));
    let direct = page_with(platform, [filler, filler, filler, filler, last].as_bytes());
    let fillers = page_with(platform, [filler; PAGES_PER_LIST_PAGE].as_bytes());
    let next = CtrlBuffInfo {
        length: 8 + size_of::<CtrlBuffInfo>().az::<u32>(),
        address: page_with(platform, direct.as_bytes()),
    };
    let chunk = page_with(platform, Chunk { list_pages: [fillers; Chunk::POINTERS], next }.as_bytes());
    for (flags, pages, list) in [
        (0, 2, [filler, last].as_bytes().to_vec()),
        (DIRECT, 5, buffer(direct, 40)),
        (CHAINED, (Chunk::POINTERS * PAGES_PER_LIST_PAGE) as u64 + 5, buffer(chunk, size_of::<Chunk>())),
    ] {
        let key =
            driver.command_with::<RegMrResp>(Opcode::RegMr, flags, reg_mr(&endpoint, pages, &list))?.r_key;
        let mut word_of = |page| fetch(platform, &mut endpoint, key, IOVA + page * PAGE);
        expect!(
            [word_of(pages - 2)?, word_of(pages - 1)?, word_of(pages)?],
            [Ok(1), Ok(WORD), Err(Status::RemoteErrorBadAddress)]
        );
    }
    Ok(())
}

fn bad_page_lists(driver: &mut Driver) -> Result<()> {
    let (mut endpoint, platform) = (ready(driver)?, driver.platform);
    let good = page_with(platform, [DMA_BASE; 8].as_bytes());
    for (flags, pages, list) in [
        (0, 5, Vec::new()),
        (0, 1, (DMA_BASE + 8).as_bytes().to_vec()),
        (DIRECT, 8, buffer(good, 56)),
        (DIRECT, 8, buffer(UNMAPPED, 64)),
        (CHAINED, 8, buffer(UNMAPPED, 20)),
        (CHAINED, 8, buffer(page_with(platform, UNMAPPED.as_bytes()), 20)),
    ] {
        expect!(
            driver.attempt(Opcode::RegMr, flags, reg_mr(&endpoint, pages, &list))?.0,
            AdminStatus::IllegalParameter
        );
    }
    // The pages themselves are not touched until a request needs them.
    let key = driver.command::<RegMrResp>(Opcode::RegMr, reg_mr(&endpoint, 1, UNMAPPED.as_bytes()))?.r_key;
    expect!(fetch(platform, &mut endpoint, key, IOVA)?, Err(Status::RemoteErrorBadAddress));
    Ok(())
}

fn malformed_commands(driver: &mut Driver) -> Result<()> {
    let endpoint = ready(driver)?;
    let mut damaged = |at: usize| {
        let mut entry = driver.frame(Opcode::AllocPd as u8, 0, &[]);
        entry[at] ^= 1;
        driver.submit(&entry).map(|(status, _)| status)
    };
    let (stale_phase, flipped_bit) = (damaged(std::mem::offset_of!(AqCommonDesc, flags))?, damaged(40)?);
    let is_checked = driver.api >= AdminApi::LongCommands as u32;
    expect!(stale_phase, AdminStatus::MalformedRequest);
    expect!(flipped_bit, if is_checked { AdminStatus::MalformedRequest } else { AdminStatus::Success });
    expect!(driver.submit(&driver.frame(200, 0, &[]))?.0, AdminStatus::BadOpcode);
    expect!(driver.attempt(Opcode::DestroyCq, 0, endpoint.cq.cq_idx)?.0, AdminStatus::ResourceBusy);
    expect!(driver.attempt(Opcode::DeallocPd, 0, endpoint.pd)?.0, AdminStatus::ResourceBusy);
    expect!(driver.attempt(Opcode::DestroyQp, 0, endpoint.qp.qp_num)?.0, AdminStatus::IllegalParameter);
    let feature = admin::FeatureCmd { feature_id: 99, ..Default::default() };
    expect!(driver.attempt(Opcode::GetFeature, 0, feature)?.0, AdminStatus::UnsupportedOpcode);
    // The card ignores a doorbell past the ring, and takes the next true one.
    driver.write(Register::AqProdDb, 1000);
    driver.command(Opcode::DestroyQp, endpoint.qp.qp_handle)
}

fn fast_mrs(driver: &mut Driver) -> Result<()> {
    let (mut endpoint, platform) = (ready(driver)?, driver.platform);
    let first = driver
        .command::<RegMrResp>(
            Opcode::AllocMr,
            admin::AllocMrCmd { pd: endpoint.pd, max_pages: 2, reserved1: 0 },
        )?
        .r_key;
    let list = page_with(platform, [platform.page(), page_with(platform, WORD.as_bytes())].as_bytes());
    for key in [first, Key(first.0 ^ 1 << 20)] {
        let request = FastMrRegReq {
            lkey: key.0.into(),
            permissions: Access::REMOTE_READ.bits(),
            flags: FastMrRegReq::DIRECT_PBL | PAGE.ilog2().az::<u8>(),
            iova: IOVA.into(),
            mr_length: (2 * PAGE).into(),
            pbl: list.into(),
            ..Default::default()
        };
        for (opcode, outcome, word) in [
            (FAST_REG, Status::Ok, Ok(WORD)),
            (FAST_REG, Status::LocalErrorInvalidLkey, Ok(WORD)),
            (FAST_INV, Status::Ok, Err(Status::RemoteErrorBadAddress)),
        ] {
            endpoint.post(opcode, 0, request.as_bytes());
            expect!(
                (status(&mut endpoint)?, fetch(platform, &mut endpoint, key, IOVA + PAGE)?),
                (outcome, word)
            );
        }
    }
    driver.command(Opcode::DeregMr, Key(first.0 ^ 1 << 20))
}

fn event_counters(driver: &mut Driver) -> Result<()> {
    let (endpoint, platform) = (Endpoint::create(driver)?, driver.platform);
    let (address, key) = (platform.page(), endpoint.key);
    let counter = driver.command(
        Opcode::CreateEventCounter,
        admin::CreateEventCounterCmd { uar: endpoint.uar, paddr: address, reserved: 0 },
    )?;
    let events = (QpEvents::READ | QpEvents::REMOTE_READ).bits();
    let attachment = admin::AttachDetachEventCounterCmd {
        cntr_handle: counter,
        qp_handle: endpoint.qp.qp_handle,
        events,
        ..Default::default()
    };
    driver.command::<()>(Opcode::AttachEventCounter, attachment)?;
    driver.command::<()>(
        Opcode::ModifyEventCounter,
        admin::ModifyEventCounterCmd { cntr_handle: counter, value: 1 << 30, ..Default::default() },
    )?;
    let mut endpoint = endpoint.make_ready(driver)?;
    fetch(platform, &mut endpoint, key, DMA_BASE)?.ok();
    expect!(driver.attempt(Opcode::DestroyEventCounter, 0, counter)?.0, AdminStatus::ResourceBusy);
    driver.command::<()>(Opcode::DetachEventCounter, attachment)?;
    fetch(platform, &mut endpoint, key, DMA_BASE)?.ok();
    expect!(platform.load::<u64>(address), (1 << 30) + 2);
    driver.command(Opcode::DestroyEventCounter, counter)
}

fn doorbell_past_the_ring(driver: &mut Driver) -> Result<()> {
    let endpoint = ready(driver)?;
    endpoint.ring(endpoint.qp.sq_db_offset, DEPTH + 1);
    let state = driver.command::<admin::QueryQpResp>(Opcode::QueryQp, endpoint.qp.qp_handle)?.qp_state;
    expect!(state, QpState::Err as u32);
    Ok(())
}

fn function_level_reset(driver: &mut Driver) -> Result<()> {
    // These are from `linux/pci_regs.h`.
    const PCI_CAPABILITY_LIST: u64 = 0x34;
    const PCI_CAP_LIST_NEXT: usize = 1;
    const PCI_CAP_ID_EXP: u8 = 0x10;
    const PCI_EXP_DEVCTL: u64 = 0x08;
    const PCI_EXP_DEVCTL_BCR_FLR: u16 = 0x8000;

    let (_endpoint, function) = (ready(driver)?, &driver.platform.function);
    let word = |region, offset| {
        let mut word = 0u32;
        function.read(region, offset, word.as_mut_bytes());
        word
    };
    let next =
        |at: &u64| Some(word(CONFIG, *at).to_le_bytes()[PCI_CAP_LIST_NEXT].into()).filter(|&next| next != 0);
    let first: u8 = word(CONFIG, PCI_CAPABILITY_LIST).wrapping_as();
    let mut capabilities = std::iter::successors(Some(first.into()), next);
    let express = capabilities
        .find(|&at| word(CONFIG, at).wrapping_as::<u8>() == PCI_CAP_ID_EXP)
        .context("no PCI Express capability")?;
    ensure!(word(admin::REGISTER_BAR, Register::AqCaps as u64) != 0, "there was nothing to reset");
    let control: u16 = word(CONFIG, express + PCI_EXP_DEVCTL).wrapping_as();
    function.write(CONFIG, express + PCI_EXP_DEVCTL, (control | PCI_EXP_DEVCTL_BCR_FLR).as_bytes());
    wait_until("reset", || word(admin::REGISTER_BAR, Register::AqCaps as u64) == 0)
}
