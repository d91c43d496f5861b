//! Each verb as libibverbs sends it. The numbers are those of the kernel's ABI.

use super::ioctl::Field::{self, Address, DmaBuf, Gid, U8, U16, U32, U64, Zeros};
use super::ioctl::Ioctl;

pub type Verb = fn(&mut Ioctl);

/// Makes the channels and the handles that follow.
pub const SET_UP: [Verb; 12] = [
    get_context,
    alloc_async_events,
    create_channel,
    alloc_pd,
    create_cq,
    create_qp,
    reg_mr,
    create_ah,
    create_counter,
    |it| modify_qp(it, TO_INIT),
    |it| modify_qp(it, TO_RTR),
    |it| modify_qp(it, TO_RTS),
];
const ASYNC_EVENTS: usize = 0;
const CHANNEL: usize = 1;
// Handles count from zero, so 6 is whatever is made next.
const PD: &[u32] = &[0, 0, 0, 6];
const CQ: &[u32] = &[1, 1, 1, 6];
const QP: &[u32] = &[2, 2, 2, 6];
const MR: &[u32] = &[3, 3, 6];
const AH: &[u32] = &[4, 4, 6];
const COUNTER: &[u32] = &[5, 5, 6];
const NEW: &[u32] = &[0];

pub const OTHERS: [Verb; 20] = [
    query_device,
    query_port,
    query_gids,
    query_qp,
    query_mr,
    reg_dmabuf_mr,
    reg_mr_ex,
    query_counter_limits,
    use_counter,
    attach_counter,
    |it| modify_qp(it, TO_RESET),
    |it| modify_qp(it, TO_SQD_OR_ERR),
    |it| _ = it.method(1, 0).handle(0, PD),
    |it| _ = it.method(3, 1).handle(0, CQ).output(1, 8),
    |it| _ = it.method(4, 1).handle(0, QP).output(1, 4),
    |it| _ = it.method(6, 0).handle(0, AH),
    |it| _ = it.method(7, 1).handle(0, MR),
    |it| _ = it.method(19, 1).handle(0, COUNTER),
    |it| command(it, 0, &[UNUSED], 8),
    |it| command(it, 0xff, &[UNUSED], 8),
];

const DRIVER_IN: u16 = 0x1000;
const DRIVER_OUT: u16 = 0x1001;
const UNUSED: Field = U64(&[0]);
const PORT: Field = U64(&[1]);
const COOKIE: Field = U64(&[1, 2]);
const LENGTH: Field = U64(&[4096, 8, 1 << 16]);
const IOVA: Field = U64(&[0, 0, 1, 0u64.wrapping_sub(4096)]);
const OFFSET: Field = U64(&[0, 0, 1, 4096]);
const ACCESS: Field = U32(&[7, 0, 1 << 20, 7, 2]);
const BUFFER: [&[Field]; 2] = [
    &[U32(&[1]), DmaBuf, U32(&[0]), U32(&[0]), Address, LENGTH],
    &[U32(&[0]), DmaBuf, U32(&[0]), U32(&[0]), Zeros(8), LENGTH],
];

/// One of the older `write` interface.
fn command(it: &mut Ioctl, number: u64, request: &[Field], response_bytes: usize) {
    it.method(0, 0)
        .fields(2, &[U64(&[number])])
        .fields(0, request)
        .output(1, response_bytes)
        .output(DRIVER_OUT, 24);
    if it.input.one_in(8) {
        it.fields(DRIVER_IN, &[Zeros(12)]);
    }
}

fn get_context(it: &mut Ioctl) {
    it.method(0, 3).output(0, 4).output(1, 8).output(DRIVER_OUT, 24);
}

fn alloc_async_events(it: &mut Ioctl) {
    it.method(16, 0).handle(0, NEW);
}

fn create_channel(it: &mut Ioctl) {
    command(it, 17, &[UNUSED], 4);
}

fn alloc_pd(it: &mut Ioctl) {
    command(it, 3, &[UNUSED], 4);
}

fn query_device(it: &mut Ioctl) {
    let number = it.input.pick(&[1, 0x8000_0001]);
    command(it, number, &[UNUSED], 304);
}

fn query_port(it: &mut Ioctl) {
    match it.input.below(3) {
        0 => _ = it.method(0, 2).fields(0, &[PORT]).output(1, 48),
        1 => _ = it.method(0, 7).fields(0, &[PORT]).output(1, 8),
        _ => command(it, 2, &[UNUSED, PORT], 40),
    }
}

fn query_gids(it: &mut Ioctl) {
    match it.input.any() {
        true => it.method(0, 6).fields(0, &[PORT]).fields(1, &[UNUSED]).fields(2, &[U32(&[0])]).output(3, 32),
        false => {
            it.method(0, 5).fields(0, &[U64(&[32, 0])]).fields(1, &[U32(&[0])]).output(2, 64).output(3, 8)
        }
    };
}

fn create_cq(it: &mut Ioctl) {
    it.method(3, 0)
        .handle(0, NEW)
        .fields(1, &[U32(&[64, 1, 32_768])])
        .fields(2, &[COOKIE])
        .channel(3, CHANNEL);
    it.fields(4, &[U32(&[0])]).fields(5, &[U32(&[0])]).output(6, 4).channel(7, ASYNC_EVENTS);
    it.fields(DRIVER_IN, &[U32(&[0]), U32(&[32, 16]), U16(&[1]), U8(&[7, 0, 1]), Zeros(5)])
        .output(DRIVER_OUT, 40);
    match it.input.below(6) {
        2 => _ = it.fields(8, &[Address]).fields(9, &[LENGTH]),
        3 => _ = it.dmabuf(10).fields(11, &[OFFSET]).fields(9, &[LENGTH]),
        choice @ 4.. => _ = it.fields(12, BUFFER[choice % 2]),
        _ => {}
    }
}

fn create_qp(it: &mut Ioctl) {
    let (sends, ring_bytes) = it.input.pick(&[(16, 1024), (16, 2048), (0, 0), (4096, 256 << 10)]);
    it.method(4, 0).handle(0, NEW).handle(2, PD).handle(4, CQ).handle(5, CQ).fields(7, &[COOKIE]);
    it.fields(8, &[U32(&[sends]), U32(&[16]), U32(&[2]), U32(&[3]), U32(&[32, 80])]);
    it.fields(9, &[U64(&[0xff, 4])]).fields(10, &[U32(&[0, 1 << 12])]).channel(12, ASYNC_EVENTS);
    let receive_ring_bytes = U32(&[256, 0, 4 << 20]);
    it.fields(
        DRIVER_IN,
        &[U32(&[0]), receive_ring_bytes, U32(&[ring_bytes]), U32(&[0]), U16(&[0, 3]), Zeros(6)],
    );
    it.output(13, 20).output(14, 4).output(DRIVER_OUT, 64);
    if it.input.one_in(32) {
        it.handle(3, NEW);
    }
}

/// The likely masks, and the likely states.
type Transition = (&'static [u32], &'static [u8]);

const TO_RESET: Transition = (&[1, 3], &[0]);
const TO_INIT: Transition = (&[0x71], &[1]);
const TO_RTR: Transition = (&[1, 0x51], &[2]);
const TO_RTS: Transition = (&[0x1_0001, 0x1_0843, 1], &[3]);
const TO_SQD_OR_ERR: Transition = (&[1, 5, 0x81], &[4, 6]);

fn modify_qp(it: &mut Ioctl, (masks, states): Transition) {
    let (qkey, current_state, port, rnr_retry) =
        (U32(&[7, 7, 7, 1 << 31]), U8(&[2, 0, 1, 3]), U8(&[1]), U8(&[7]));
    let paths_to_keys = [Zeros(64), U32(QP), U32(masks), qkey, Zeros(20)];
    let states_to_end = [U8(states), current_state, Zeros(6), port, U16(&[0]), rnr_retry, U32(&[0])];
    command(it, 26, &[&paths_to_keys[..], &states_to_end].concat(), 0);
}

fn query_qp(it: &mut Ioctl) {
    command(it, 25, &[UNUSED, U32(QP), U32(&[1, 0x9_0871])], 128);
}

fn create_ah(it: &mut Ioctl) {
    let (is_global, port) = (U8(&[1]), U8(&[1]));
    command(it, 5, &[UNUSED, COOKIE, U32(PD), U32(&[0]), Gid, Zeros(13), is_global, port, U8(&[0])], 4);
}

fn reg_mr(it: &mut Ioctl) {
    command(it, 9, &[UNUSED, Address, LENGTH, IOVA, U32(PD), ACCESS], 12);
}

fn reg_dmabuf_mr(it: &mut Ioctl) {
    it.method(7, 4).handle(0, NEW).handle(1, PD).fields(2, &[OFFSET]).fields(3, &[LENGTH]).fields(4, &[IOVA]);
    it.fields(5, &[DmaBuf]).fields(6, &[ACCESS]).output(7, 4).output(8, 4);
}

fn reg_mr_ex(it: &mut Ioctl) {
    it.method(7, 5).handle(0, NEW).handle(1, PD).fields(3, &[IOVA]).fields(5, &[LENGTH]).fields(6, &[ACCESS]);
    it.output(9, 4).output(10, 4);
    match it.input.any() {
        true => it.dmabuf(7).fields(8, &[OFFSET]),
        false => it.fields(4, &[Address]),
    };
}

fn query_mr(it: &mut Ioctl) {
    it.method(7, 0x1000)
        .handle(0x1000, MR)
        .output(0x1001, 2)
        .output(0x1002, 2)
        .output(0x1003, 2)
        .output(0x1004, 2);
}

fn query_counter_limits(it: &mut Ioctl) {
    it.method(0, 8).output(0, 4).output(1, 8).output(2, 4);
}

fn create_counter(it: &mut Ioctl) {
    let [successes, errors] = [(); 2].map(|()| it.input.pick(&BUFFER));
    it.method(19, 0).handle(0, NEW).fields(0x1000, successes).fields(0x1001, errors);
}

fn use_counter(it: &mut Ioctl) {
    it.handle(0, COUNTER).fields(1, &[U64(&[0, 1])]);
    match it.input.one_in(4) {
        true => it.method(19, 3).output(2, 8),
        false => it.method(19, 2).fields(2, &[U64(&[0, 1])]).fields(3, &[U64(&[1, u64::MAX])]),
    };
}

fn attach_counter(it: &mut Ioctl) {
    it.method(4, 2).handle(0, QP).handle(1, COUNTER).fields(2, &[U32(&[0x3f, 1, 8])]);
}
