//! What a card must do with the commands that Linux's driver never sends.

use anyhow::{Context, Result, ensure};
use softefa_device_model::abi::admin::{
    AdminApi, AdminStatus, Chunk, AqCommonDesc, CtrlBuffInfo, Feature, RegMrResp, Opcode, PAGES_PER_LIST_PAGE,
    Register,
};
use softefa_device_model::abi::io::FastMrRegReq;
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
    ("fast regions are registered and invalidated", fast_regions),
    ("event counters count until they are detached", event_counters),
    ("a doorbell past the ring stops the queue pair", doorbell_past_the_ring),
    ("a function-level reset destroys everything", function_level_reset),
];

/// Each check starts from a reset. `passed` hears of it afterwards.
pub fn run(platform: &Platform, passed: impl Fn(&str)) -> Result<()> {
    CHECKS.into_iter().try_for_each(|(name, check)| {
        check(&mut Driver::start(platform)?).context(name).map(|()| passed(name))
    })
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
        driver.command::<[u64; 2]>(Opcode::GetStats, admin::AqGetStatsCmd { kind: 1, ..Default::default() })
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
        expect!([send.req_id, send.length, send.ah, send.source_qp].as_bytes().to_vec(), id.as_bytes());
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
    expect!((event.phase, event.cq), (1, endpoint.cq.number));
    Ok(())
}

fn keep_alive(driver: &mut Driver) -> Result<()> {
    expect!(driver.platform.load::<u64>(driver.notifications), 0);
    let groups = admin::FeatureAenqDesc { supported: 0, enabled: 1 << admin::KEEP_ALIVE_GROUP };
    let command = admin::FeatureCmd { feature: Feature::AenqConfig as u8, groups, ..Default::default() };
    driver.command::<()>(Opcode::SetFeature, command)?;
    let first = driver.platform.await_entry(
        "keep-alive",
        driver.notifications,
        |it: admin::AenqEntry| { it.phase } == 1,
    )?;
    expect!(first.group, admin::KEEP_ALIVE_GROUP);
    Ok(())
}

fn region(endpoint: &Endpoint, page_count: u64, list: &[u8]) -> admin::RegMrCmd {
    let mut pages = [0; 4];
    pages.as_mut_bytes()[..list.len()].copy_from_slice(list);
    let (length, flags, permissions) = (page_count * PAGE, PAGE.ilog2() as u8, Access::REMOTE_READ.bits());
    admin::RegMrCmd { pd: endpoint.pd, pages, length, flags, permissions, iova: IOVA, ..Default::default() }
}

const DIRECT: u8 = AqCommonDesc::CTRL_DATA;
const CHAINED: u8 = DIRECT | AqCommonDesc::CTRL_DATA_INDIRECT;

fn buffer(address: u64, length: usize) -> Vec<u8> {
    CtrlBuffInfo { length: length as u32, address }.as_bytes().into()
}

/// In each region all pages but the last are one and the same.
fn page_lists(driver: &mut Driver) -> Result<()> {
    let (mut endpoint, platform) = (ready(driver)?, driver.platform);
    let (filler, last) = (page_with(platform, 1u64.as_bytes()), page_with(platform, WORD.as_bytes()));
    let direct = page_with(platform, [filler, filler, filler, filler, last].as_bytes());
    let fillers = page_with(platform, [filler; PAGES_PER_LIST_PAGE].as_bytes());
    let next = CtrlBuffInfo {
        length: 8 + size_of::<CtrlBuffInfo>() as u32,
        address: page_with(platform, direct.as_bytes()),
    };
    let chunk = page_with(platform, Chunk { list_pages: [fillers; Chunk::POINTERS], next }.as_bytes());
    for (flags, pages, list) in [
        (0, 2, [filler, last].as_bytes().to_vec()),
        (DIRECT, 5, buffer(direct, 40)),
        (CHAINED, (Chunk::POINTERS * PAGES_PER_LIST_PAGE) as u64 + 5, buffer(chunk, size_of::<Chunk>())),
    ] {
        let key = driver.command_with::<RegMrResp>(Opcode::RegMr, flags, region(&endpoint, pages, &list))?.rkey;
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
            driver.attempt(Opcode::RegMr, flags, region(&endpoint, pages, &list))?.0,
            AdminStatus::IllegalParameter
        );
    }
    // The pages themselves are not touched until a request needs them.
    let key = driver.command::<RegMrResp>(Opcode::RegMr, region(&endpoint, 1, UNMAPPED.as_bytes()))?.rkey;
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
    let (stale_phase, flipped_bit) = (damaged(3)?, damaged(40)?);
    let is_checked = driver.api >= AdminApi::LongCommands as u32;
    expect!(stale_phase, AdminStatus::MalformedRequest);
    expect!(flipped_bit, if is_checked { AdminStatus::MalformedRequest } else { AdminStatus::Success });
    expect!(driver.submit(&driver.frame(200, 0, &[]))?.0, AdminStatus::BadOpcode);
    expect!(driver.attempt(Opcode::DestroyCq, 0, endpoint.cq.number)?.0, AdminStatus::ResourceBusy);
    expect!(driver.attempt(Opcode::DeallocPd, 0, endpoint.pd)?.0, AdminStatus::ResourceBusy);
    expect!(driver.attempt(Opcode::DestroyQp, 0, endpoint.qp.number)?.0, AdminStatus::IllegalParameter);
    let feature = admin::FeatureCmd { feature: 99, ..Default::default() };
    expect!(driver.attempt(Opcode::GetFeature, 0, feature)?.0, AdminStatus::UnsupportedOpcode);
    // The card ignores a doorbell past the ring, and takes the next true one.
    driver.write(Register::AqProdDb, 1000);
    driver.command(Opcode::DestroyQp, endpoint.qp.handle)
}

fn fast_regions(driver: &mut Driver) -> Result<()> {
    let (mut endpoint, platform) = (ready(driver)?, driver.platform);
    let first = driver
        .command::<RegMrResp>(Opcode::AllocMr, admin::AllocMrCmd { pd: endpoint.pd, max_pages: 2, reserved: 0 })?
        .rkey;
    let list = page_with(platform, [platform.page(), page_with(platform, WORD.as_bytes())].as_bytes());
    for key in [first, Key(first.0 ^ 1 << 20)] {
        let request = FastMrRegReq {
            key: key.0.into(),
            permissions: Access::REMOTE_READ.bits(),
            flags: FastMrRegReq::DIRECT_PBL | PAGE.ilog2() as u8,
            iova: IOVA.into(),
            length: (2 * PAGE).into(),
            pages: list.into(),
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
    driver.command(Opcode::DeregMr, first)
}

fn event_counters(driver: &mut Driver) -> Result<()> {
    let (endpoint, platform) = (Endpoint::create(driver)?, driver.platform);
    let (address, key) = (platform.page(), endpoint.key);
    let counter = driver.command(
        Opcode::CreateEventCounter,
        admin::CreateEventCounterCmd { uar: endpoint.uar, address, reserved: 0 },
    )?;
    let events = (QpEvents::READ | QpEvents::REMOTE_READ).bits();
    let attachment =
        admin::AttachDetachEventCounterCmd { counter, qp_handle: endpoint.qp.handle, events, ..Default::default() };
    driver.command::<()>(Opcode::AttachEventCounter, attachment)?;
    driver.command::<()>(
        Opcode::ModifyEventCounter,
        admin::ModifyEventCounterCmd { counter, value: 1 << 30, ..Default::default() },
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
    endpoint.ring(endpoint.qp.send_doorbell, DEPTH + 1);
    let state = driver.command::<admin::QueryQpResp>(Opcode::QueryQp, endpoint.qp.handle)?.state;
    expect!(state, QpState::Err as u32);
    Ok(())
}

fn function_level_reset(driver: &mut Driver) -> Result<()> {
    const EXPRESS: u8 = 0x10;
    let (_endpoint, function) = (ready(driver)?, &driver.platform.function);
    let word = |region, offset| {
        let mut word = 0u32;
        function.read(region, offset, word.as_mut_bytes());
        word
    };
    let next = |at: &u64| Some((word(CONFIG, *at) >> 8 & 0xff).into()).filter(|&next| next != 0);
    let mut capabilities = std::iter::successors(Some((word(CONFIG, 0x34) & 0xff).into()), next);
    let express =
        capabilities.find(|&at| word(CONFIG, at) as u8 == EXPRESS).context("no PCI Express capability")?;
    ensure!(word(admin::REGISTER_BAR, Register::AqCaps as u64) != 0, "there was nothing to reset");
    function.write(CONFIG, express + 8, (word(CONFIG, express + 8) as u16 | 1 << 15).as_bytes());
    wait_until("reset", || word(admin::REGISTER_BAR, Register::AqCaps as u64) == 0)
}
