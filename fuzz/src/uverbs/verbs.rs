//! Each verb as libibverbs sends it.

use az::Az;
use softefa_device_model::abi::QpState;

use super::ioctl::Field::{self, Address, DmaBuf, Gid, U8, U16, U32, U64, Zeros};
use super::ioctl::Ioctl;
use softefa_verbs::abi::efa_abi::*;
use softefa_verbs::abi::ib_user_ioctl_cmds::*;
use softefa_verbs::abi::ib_user_ioctl_verbs::*;
use softefa_verbs::abi::ib_user_verbs::*;
use softefa_verbs::abi::ib_verbs::*;

pub type Verb = fn(&mut Ioctl);

/// These verbs make the channels and the handles that follow.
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
    |it| _ = it.method(UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY).handle(UVERBS_ATTR_DESTROY_PD_HANDLE, PD),
    |it| {
        _ = it
            .method(UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_DESTROY)
            .handle(UVERBS_ATTR_DESTROY_CQ_HANDLE, CQ)
            .output(UVERBS_ATTR_DESTROY_CQ_RESP, 8)
    },
    |it| {
        _ = it
            .method(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_DESTROY)
            .handle(UVERBS_ATTR_DESTROY_QP_HANDLE, QP)
            .output(UVERBS_ATTR_DESTROY_QP_RESP, 4)
    },
    |it| _ = it.method(UVERBS_OBJECT_AH, UVERBS_METHOD_AH_DESTROY).handle(UVERBS_ATTR_DESTROY_AH_HANDLE, AH),
    |it| _ = it.method(UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY).handle(UVERBS_ATTR_DESTROY_MR_HANDLE, MR),
    |it| {
        _ = it
            .method(UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_DESTROY)
            .handle(UVERBS_ATTR_DESTROY_COMP_CNTR_HANDLE, COUNTER)
    },
    |it| command(it, IB_USER_VERBS_CMD_GET_CONTEXT, &[UNUSED], 8),
    |it| command(it, IB_USER_VERBS_CMD_COMMAND_MASK, &[UNUSED], 8),
];

const UNUSED: Field = U64(&[0]);
const PORT: Field = U64(&[1]);
const COOKIE: Field = U64(&[1, 2]);
const LENGTH: Field = U64(&[4096, 8, 1 << 16]);
const IOVA: Field = U64(&[0, 0, 1, 0u64.wrapping_sub(4096)]);
const OFFSET: Field = U64(&[0, 0, 1, 4096]);
const ALL_RIGHTS: u32 =
    IB_UVERBS_ACCESS_LOCAL_WRITE | IB_UVERBS_ACCESS_REMOTE_WRITE | IB_UVERBS_ACCESS_REMOTE_READ;
const ACCESS: Field =
    U32(&[ALL_RIGHTS, 0, IB_UVERBS_ACCESS_RELAXED_ORDERING, ALL_RIGHTS, IB_UVERBS_ACCESS_REMOTE_WRITE]);
/// These are the two kinds of `ib_uverbs_buffer_desc`.
const BUFFER: [&[Field]; 2] = [
    &[U32(&[IB_UVERBS_BUFFER_TYPE_VA]), DmaBuf, U32(&[0]), U32(&[0]), Address, LENGTH],
    &[U32(&[IB_UVERBS_BUFFER_TYPE_DMABUF]), DmaBuf, U32(&[0]), U32(&[0]), Zeros(8), LENGTH],
];

/// Sends a command of the older `write` interface.
fn command(it: &mut Ioctl, number: u64, request: &[Field], response_bytes: usize) {
    it.method(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE)
        .fields(UVERBS_ATTR_WRITE_CMD, &[U64(&[number])])
        .fields(UVERBS_ATTR_CORE_IN, request)
        .output(UVERBS_ATTR_CORE_OUT, response_bytes)
        .output(UVERBS_ATTR_UHW_OUT, 24);
    if it.input.one_in(8) {
        it.fields(UVERBS_ATTR_UHW_IN, &[Zeros(12)]);
    }
}

fn get_context(it: &mut Ioctl) {
    it.method(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT)
        .output(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, 4)
        .output(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, 8)
        .fields(
            UVERBS_ATTR_UHW_IN,
            &[
                U32(
                    &[EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_TX_BATCH | EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_MIN_SQ_WR],
                ),
                Zeros(4),
            ],
        )
        .output(UVERBS_ATTR_UHW_OUT, 24);
}

fn alloc_async_events(it: &mut Ioctl) {
    it.method(UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC)
        .handle(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, NEW);
}

fn create_channel(it: &mut Ioctl) {
    command(it, IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, &[UNUSED], 4);
}

fn alloc_pd(it: &mut Ioctl) {
    command(it, IB_USER_VERBS_CMD_ALLOC_PD, &[UNUSED], 4);
}

fn query_device(it: &mut Ioctl) {
    let extended = IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_QUERY_DEVICE;
    let number = it.input.pick(&[IB_USER_VERBS_CMD_QUERY_DEVICE, extended]);
    command(it, number, &[UNUSED], 304);
}

fn query_port(it: &mut Ioctl) {
    match it.input.below(3) {
        0 => {
            _ = it
                .method(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT)
                .fields(UVERBS_ATTR_QUERY_PORT_PORT_NUM, &[PORT])
                .output(UVERBS_ATTR_QUERY_PORT_RESP, 48)
        }
        1 => {
            _ = it
                .method(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT_SPEED)
                .fields(UVERBS_ATTR_QUERY_PORT_SPEED_PORT_NUM, &[PORT])
                .output(UVERBS_ATTR_QUERY_PORT_SPEED_RESP, 8)
        }
        _ => command(it, IB_USER_VERBS_CMD_QUERY_PORT, &[UNUSED, PORT], 40),
    }
}

fn query_gids(it: &mut Ioctl) {
    if it.input.any() {
        it.method(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY)
            .fields(UVERBS_ATTR_QUERY_GID_ENTRY_PORT, &[PORT])
            .fields(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX, &[UNUSED])
            .fields(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS, &[U32(&[0])])
            .output(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, 32);
    } else {
        it.method(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE)
            .fields(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE, &[U64(&[32, 0])])
            .fields(UVERBS_ATTR_QUERY_GID_TABLE_FLAGS, &[U32(&[0])])
            .output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, 64)
            .output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, 8);
    }
}

fn create_cq(it: &mut Ioctl) {
    it.method(UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE)
        .handle(UVERBS_ATTR_CREATE_CQ_HANDLE, NEW)
        .fields(UVERBS_ATTR_CREATE_CQ_CQE, &[U32(&[64, 1, 32_768])])
        .fields(UVERBS_ATTR_CREATE_CQ_USER_HANDLE, &[COOKIE])
        .channel(UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL, CHANNEL);
    it.fields(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, &[U32(&[0])])
        .fields(UVERBS_ATTR_CREATE_CQ_FLAGS, &[U32(&[0])])
        .output(UVERBS_ATTR_CREATE_CQ_RESP_CQE, 4)
        .channel(UVERBS_ATTR_CREATE_CQ_EVENT_FD, ASYNC_EVENTS);
    it.fields(UVERBS_ATTR_UHW_IN, &[U32(&[0]), U32(&[32, 16]), U16(&[1]), U8(&[7, 0, 1]), Zeros(5)])
        .output(UVERBS_ATTR_UHW_OUT, 40);
    match it.input.below(6) {
        2 => {
            _ = it
                .fields(UVERBS_ATTR_CREATE_CQ_BUFFER_VA, &[Address])
                .fields(UVERBS_ATTR_CREATE_CQ_BUFFER_LENGTH, &[LENGTH])
        }
        3 => {
            _ = it
                .dmabuf(UVERBS_ATTR_CREATE_CQ_BUFFER_FD)
                .fields(UVERBS_ATTR_CREATE_CQ_BUFFER_OFFSET, &[OFFSET])
                .fields(UVERBS_ATTR_CREATE_CQ_BUFFER_LENGTH, &[LENGTH])
        }
        choice @ 4.. => _ = it.fields(UVERBS_ATTR_CREATE_CQ_BUF_UMEM, BUFFER[choice % 2]),
        _ => {}
    }
}

fn create_qp(it: &mut Ioctl) {
    let (sends, ring_bytes) = it.input.pick(&[(16, 1024), (16, 2048), (0, 0), (4096, 256 << 10)]);
    it.method(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE)
        .handle(UVERBS_ATTR_CREATE_QP_HANDLE, NEW)
        .handle(UVERBS_ATTR_CREATE_QP_PD_HANDLE, PD)
        .handle(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE, CQ)
        .handle(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE, CQ)
        .fields(UVERBS_ATTR_CREATE_QP_USER_HANDLE, &[COOKIE]);
    it.fields(UVERBS_ATTR_CREATE_QP_CAP, &[U32(&[sends]), U32(&[16]), U32(&[2]), U32(&[3]), U32(&[32, 80])]);
    it.fields(UVERBS_ATTR_CREATE_QP_TYPE, &[U64(&[IB_UVERBS_QPT_DRIVER.into(), IB_UVERBS_QPT_UD.into()])])
        .fields(UVERBS_ATTR_CREATE_QP_FLAGS, &[U32(&[0, IB_UVERBS_QP_CREATE_SQ_SIG_ALL.az()])])
        .channel(UVERBS_ATTR_CREATE_QP_EVENT_FD, ASYNC_EVENTS);
    let receive_ring_bytes = U32(&[256, 0, 4 << 20]);
    it.fields(
        UVERBS_ATTR_UHW_IN,
        &[U32(&[0]), receive_ring_bytes, U32(&[ring_bytes]), U32(&[0]), U16(&[0, 3]), Zeros(6)],
    );
    it.output(UVERBS_ATTR_CREATE_QP_RESP_CAP, 20)
        .output(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, 4)
        .output(UVERBS_ATTR_UHW_OUT, 64);
    if it.input.one_in(32) {
        it.handle(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE, NEW);
    }
}

/// The likely values of a request to modify a QP.
struct Transition {
    masks: &'static [u32],
    states: &'static [u8],
}

const KEYS: u32 = IB_QP_PKEY_INDEX | IB_QP_QKEY;
const RTS_OPTIONS: u32 = IB_QP_CUR_STATE | IB_QP_QKEY | IB_QP_RNR_RETRY;
const TO_RESET: Transition =
    Transition { masks: &[IB_QP_STATE, IB_QP_STATE | IB_QP_CUR_STATE], states: &[QpState::Reset as u8] };
const TO_INIT: Transition =
    Transition { masks: &[IB_QP_STATE | KEYS | IB_QP_PORT], states: &[QpState::Init as u8] };
const TO_RTR: Transition =
    Transition { masks: &[IB_QP_STATE, IB_QP_STATE | KEYS], states: &[QpState::Rtr as u8] };
const TO_RTS: Transition = Transition {
    masks: &[IB_QP_STATE | IB_QP_SQ_PSN, IB_QP_STATE | IB_QP_SQ_PSN | RTS_OPTIONS, IB_QP_STATE],
    states: &[QpState::Rts as u8],
};
const TO_SQD_OR_ERR: Transition = Transition {
    masks: &[IB_QP_STATE, IB_QP_STATE | IB_QP_EN_SQD_ASYNC_NOTIFY, IB_QP_STATE | IB_QP_AV],
    states: &[QpState::Sqd as u8, QpState::Err as u8],
};

fn modify_qp(it: &mut Ioctl, Transition { masks, states }: Transition) {
    let qkey = U32(&[7, 7, 7, 1 << 31]);
    let current_state =
        U8(&[QpState::Rtr as u8, QpState::Reset as u8, QpState::Init as u8, QpState::Rts as u8]);
    let port = U8(&[1]);
    let rnr_retry = U8(&[7]);
    let paths_to_keys = [Zeros(64), U32(QP), U32(masks), qkey, Zeros(20)];
    let states_to_end = [U8(states), current_state, Zeros(6), port, U16(&[0]), rnr_retry, U32(&[0])];
    command(it, IB_USER_VERBS_CMD_MODIFY_QP, &[&paths_to_keys[..], &states_to_end].concat(), 0);
}

fn query_qp(it: &mut Ioctl) {
    let all = IB_QP_STATE | KEYS | IB_QP_PORT | IB_QP_RNR_RETRY | IB_QP_SQ_PSN | IB_QP_CAP;
    command(it, IB_USER_VERBS_CMD_QUERY_QP, &[UNUSED, U32(QP), U32(&[IB_QP_STATE, all])], 128);
}

fn create_ah(it: &mut Ioctl) {
    let is_global = U8(&[1]);
    let port = U8(&[1]);
    command(
        it,
        IB_USER_VERBS_CMD_CREATE_AH,
        &[UNUSED, COOKIE, U32(PD), U32(&[0]), Gid, Zeros(13), is_global, port, U8(&[0])],
        4,
    );
}

fn reg_mr(it: &mut Ioctl) {
    command(it, IB_USER_VERBS_CMD_REG_MR, &[UNUSED, Address, LENGTH, IOVA, U32(PD), ACCESS], 12);
}

fn reg_dmabuf_mr(it: &mut Ioctl) {
    it.method(UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR)
        .handle(UVERBS_ATTR_REG_DMABUF_MR_HANDLE, NEW)
        .handle(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE, PD)
        .fields(UVERBS_ATTR_REG_DMABUF_MR_OFFSET, &[OFFSET])
        .fields(UVERBS_ATTR_REG_DMABUF_MR_LENGTH, &[LENGTH])
        .fields(UVERBS_ATTR_REG_DMABUF_MR_IOVA, &[IOVA]);
    it.fields(UVERBS_ATTR_REG_DMABUF_MR_FD, &[DmaBuf])
        .fields(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS, &[ACCESS])
        .output(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, 4)
        .output(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, 4);
}

fn reg_mr_ex(it: &mut Ioctl) {
    it.method(UVERBS_OBJECT_MR, UVERBS_METHOD_REG_MR)
        .handle(UVERBS_ATTR_REG_MR_HANDLE, NEW)
        .handle(UVERBS_ATTR_REG_MR_PD_HANDLE, PD)
        .fields(UVERBS_ATTR_REG_MR_IOVA, &[IOVA])
        .fields(UVERBS_ATTR_REG_MR_LENGTH, &[LENGTH])
        .fields(UVERBS_ATTR_REG_MR_ACCESS_FLAGS, &[ACCESS]);
    it.output(UVERBS_ATTR_REG_MR_RESP_LKEY, 4).output(UVERBS_ATTR_REG_MR_RESP_RKEY, 4);
    if it.input.any() {
        it.dmabuf(UVERBS_ATTR_REG_MR_FD).fields(UVERBS_ATTR_REG_MR_FD_OFFSET, &[OFFSET]);
    } else {
        it.fields(UVERBS_ATTR_REG_MR_ADDR, &[Address]);
    }
}

fn query_mr(it: &mut Ioctl) {
    it.method(UVERBS_OBJECT_MR, EFA_IB_METHOD_MR_QUERY)
        .handle(EFA_IB_ATTR_QUERY_MR_HANDLE, MR)
        .output(EFA_IB_ATTR_QUERY_MR_RESP_IC_ID_VALIDITY, 2)
        .output(EFA_IB_ATTR_QUERY_MR_RESP_RECV_IC_ID, 2)
        .output(EFA_IB_ATTR_QUERY_MR_RESP_RDMA_READ_IC_ID, 2)
        .output(EFA_IB_ATTR_QUERY_MR_RESP_RDMA_RECV_IC_ID, 2);
}

fn query_counter_limits(it: &mut Ioctl) {
    it.method(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_COMP_CNTR_CAPS)
        .output(UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_MAX_COUNTERS, 4)
        .output(UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_MAX_VALUE, 8)
        .output(UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_SUPPORTED_QP_ATTACH_OPS, 4);
}

fn create_counter(it: &mut Ioctl) {
    let [successes, errors] = [(); 2].map(|()| it.input.pick(&BUFFER));
    it.method(UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_CREATE)
        .handle(UVERBS_ATTR_CREATE_COMP_CNTR_HANDLE, NEW)
        .fields(EFA_IB_ATTR_CREATE_COMP_CNTR_COMP_BUFFER, successes)
        .fields(EFA_IB_ATTR_CREATE_COMP_CNTR_ERR_BUFFER, errors);
}

fn use_counter(it: &mut Ioctl) {
    let entry = U64(&[IB_UVERBS_COMP_CNTR_ENTRY_COMP, IB_UVERBS_COMP_CNTR_ENTRY_ERR]);
    if it.input.one_in(4) {
        it.method(UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_READ)
            .handle(UVERBS_ATTR_READ_COMP_CNTR_HANDLE, COUNTER)
            .fields(UVERBS_ATTR_READ_COMP_CNTR_ENTRY, &[entry])
            .output(UVERBS_ATTR_READ_COMP_CNTR_RESP_VALUE, 8);
    } else {
        let op = U64(&[IB_UVERBS_COMP_CNTR_MODIFY_OP_SET, IB_UVERBS_COMP_CNTR_MODIFY_OP_INC]);
        it.method(UVERBS_OBJECT_COMP_CNTR, UVERBS_METHOD_COMP_CNTR_MODIFY)
            .handle(UVERBS_ATTR_MODIFY_COMP_CNTR_HANDLE, COUNTER)
            .fields(UVERBS_ATTR_MODIFY_COMP_CNTR_ENTRY, &[entry])
            .fields(UVERBS_ATTR_MODIFY_COMP_CNTR_OP, &[op])
            .fields(UVERBS_ATTR_MODIFY_COMP_CNTR_VALUE, &[U64(&[1, u64::MAX])]);
    }
}

fn attach_counter(it: &mut Ioctl) {
    it.method(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_ATTACH_COMP_CNTR)
        .handle(UVERBS_ATTR_QP_ATTACH_COMP_CNTR_HANDLE, QP)
        .handle(UVERBS_ATTR_QP_ATTACH_COMP_CNTR_CNTR_HANDLE, COUNTER)
        .fields(UVERBS_ATTR_QP_ATTACH_COMP_CNTR_OP_MASK, &[U32(&[0x3f, 1, 8])]);
}
