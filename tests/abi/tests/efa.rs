//! The card's ABI against the source of the newest kernel's `efa.ko`.
//!
//! That source lacks wide WQEs and the CQ doorbell, which only rdma-core's private headers define.

use std::fmt::Debug;
use std::fs;
use std::mem::offset_of;

use softefa_abi_tests::{Headers, fields, latest_kernel, layout};
use softefa_device_model::abi::admin::*;
use softefa_device_model::abi::io::{self, Cqe, FastMrRegReq, RxDesc, TxBufDesc, TxMetaDesc, TxWqe};
use softefa_device_model::abi::regs::{self, Register};
use softefa_device_model::abi::{
    Access, AhNumber, Counter, CqNumber, EqNumber, Key, Operation, PdNumber, QpEvents, QpState, Status,
    UarNumber,
};
use strum::VariantArray;

/// This stands in for the kernel's own headers. `efa_common_defs.h` includes one of those, so its only
/// structure is repeated here.
const PREAMBLE: &str = "
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
#define __packed __attribute__((packed))
#define BIT(n) (1ULL << (n))
#define GENMASK(high, low) (BIT((high) + 1) - BIT(low))
#define IN_FIELD(mask, value) ((value) << __builtin_ctzll(mask))
struct efa_common_mem_addr { u32 mem_addr_low, mem_addr_high; };
#include <efa_admin_defs.h>
#include <efa_admin_cmds_defs.h>
#include <efa_io_defs.h>
#include <efa_regs_defs.h>
";

fn source(name: &str) -> String {
    fs::read_to_string(latest_kernel().join("efa").join(name)).unwrap()
}

fn check(assert: impl FnOnce(&mut Headers)) {
    check_with("", assert);
}

fn check_with(definitions: &str, assert: impl FnOnce(&mut Headers)) {
    let mut headers = Headers::new(&[latest_kernel().join("efa")], &format!("{PREAMBLE}{definitions}"));
    assert(&mut headers);
    headers.check();
}

/// Turns `QueueAttr1` into `_QUEUE_ATTR_1`.
fn c_suffix(variant: impl Debug) -> String {
    let letter = |c: char| if c.is_lowercase() { c.to_uppercase().to_string() } else { format!("_{c}") };
    format!("{variant:?}").chars().map(letter).collect()
}

/// Asserts that each variant `FooBar` has the value of `<prefix>_FOO_BAR`.
macro_rules! variants {
    ($headers:expr, $ours:ty, $prefix:literal) => {
        for &variant in <$ours>::VARIANTS {
            $headers.value(&format!("{}{}", $prefix, c_suffix(variant)), variant as u32);
        }
    };
}

/// Asserts that each constant `X` has the value of `<prefix>_X_MASK`. `.0` after the list unwraps a field.
macro_rules! masks {
    ($headers:expr, $ours:ident, $prefix:literal, [$($name:ident),*]) => {
        $($headers.value(concat!($prefix, "_", stringify!($name), "_MASK"), $ours::$name);)*
    };
    ($headers:expr, $ours:ident, $prefix:literal, [$($name:ident),*].0) => {
        $($headers.value(concat!($prefix, "_", stringify!($name), "_MASK"), $ours::$name.0);)*
    };
}

/// Asserts the layout of a response, which upstream begins with the header of a completion.
macro_rules! response {
    ($headers:expr, $ours:ty, $theirs:literal, [$($field:ident),*]) => {
        let start = offset_of!(AcqEntry, response_specific_data);
        $headers.value(concat!("sizeof(", $theirs, ")"), start + size_of::<$ours>());
        $(
            let size = softefa_abi_tests::size_of_field(|it: &$ours| &raw const it.$field);
            field_at($headers, $theirs, stringify!($field), start + offset_of!($ours, $field), size);
        )*
    };
}

fn field_at(headers: &mut Headers, theirs: &str, field: &str, offset: usize, size: usize) {
    headers.value(&format!("offsetof({theirs}, {field})"), offset);
    headers.value(&format!("sizeof((({theirs} *)0)->{field})"), size);
}

/// Asserts that our one `u64` lies over the two halves of an address.
fn address_at(headers: &mut Headers, theirs: &str, [low, high]: [&str; 2], offset: usize) {
    field_at(headers, theirs, low, offset, size_of::<u32>());
    field_at(headers, theirs, high, offset + size_of::<u32>(), size_of::<u32>());
}

#[test]
fn registers_have_their_offsets_and_masks() {
    check(|headers| {
        for &register in Register::VARIANTS {
            headers.value(&format!("EFA_REGS_{register}_OFF"), register as u16);
        }
        masks!(
            headers,
            regs,
            "EFA_REGS",
            [
                CAPS_CONTIGUOUS_QUEUE_REQUIRED,
                INTR_MASK_EN,
                DEV_CTL_DEV_RESET,
                DEV_STS_READY,
                DEV_STS_RESET_IN_PROGRESS,
                EQ_DB_ARM
            ]
        );
        masks!(
            headers,
            regs,
            "EFA_REGS",
            [
                VERSION_MINOR_VERSION,
                CONTROLLER_VERSION_SUBMINOR_VERSION,
                CAPS_RESET_TIMEOUT,
                CAPS_DMA_ADDR_WIDTH,
                CAPS_ADMIN_CMD_TO,
                DEV_CTL_RESET_REASON,
                AQ_CAPS_AQ_DEPTH,
                AQ_CAPS_AQ_ENTRY_SIZE,
                ACQ_CAPS_ACQ_DEPTH,
                ACQ_CAPS_ACQ_ENTRY_SIZE,
                ACQ_CAPS_ACQ_MSIX_VECTOR,
                MMIO_REG_READ_REQ_ID,
                MMIO_REG_READ_REG_OFF,
                EQ_DB_EQN
            ]
            .0
        );
        headers.value("EFA_REGS_RESET_SHUTDOWN", regs::RESET_SHUTDOWN);
        headers.value("EFA_REGS_AENQ_CAPS_AENQ_DEPTH_MASK", regs::ACQ_CAPS_ACQ_DEPTH.0);
        headers.value("EFA_REGS_AENQ_CAPS_AENQ_ENTRY_SIZE_MASK", regs::ACQ_CAPS_ACQ_ENTRY_SIZE.0);
        headers.value("EFA_REGS_AENQ_CAPS_AENQ_MSIX_VECTOR_MASK", regs::ACQ_CAPS_ACQ_MSIX_VECTOR.0);
        layout!(
            headers,
            MmioReadResp,
            "struct efa_admin_mmio_req_read_less_resp",
            [req_id, reg_off, reg_val]
        );
    });
}

#[test]
fn enums_have_their_numbers() {
    check(|headers| {
        variants!(headers, Opcode, "EFA_ADMIN");
        variants!(headers, AdminStatus, "EFA_ADMIN");
        variants!(headers, Feature, "EFA_ADMIN");
        variants!(headers, AenqGroup, "EFA_ADMIN");
        variants!(headers, QpType, "EFA_ADMIN_QP_TYPE");
        variants!(headers, QpState, "EFA_ADMIN_QP_STATE");
        variants!(headers, StatsScope, "EFA_ADMIN_GET_STATS_SCOPE");
        variants!(headers, StatsType, "EFA_ADMIN_GET_STATS_TYPE");
        variants!(headers, CounterModifyOp, "EFA_ADMIN_EVENT_COUNTER_MODIFY");
        variants!(headers, Status, "EFA_IO_COMP_STATUS");
        headers
            .value("EFA_ADMIN_EVENT_COUNTER_ATTACH_QP_EVENTS", AttachDetachEventCounterCmd::ATTACH_QP_EVENTS);
        headers.value("EFA_IO_SEND", Operation::Send as u8);
        headers.value("EFA_IO_RDMA_READ", Operation::Read as u8);
        headers.value("EFA_IO_RDMA_WRITE", Operation::Write as u8);
        headers.value("EFA_IO_FAST_REG", io::FAST_REG);
        headers.value("EFA_IO_FAST_INV", io::FAST_INV);
    });
}

#[test]
fn the_entries_of_the_admin_and_event_queues_match() {
    check(|headers| {
        // A newer driver may raise its version before the card does.
        headers.value(&format!("EFA_ADMIN_API_VERSION_MINOR >= {}", AdminApi::default() as u8), 1);
        headers.value("sizeof(struct efa_admin_aq_entry)", AQ_ENTRY_SIZE);
        headers.value("sizeof(struct efa_admin_aq_entry_v2)", AQ_ENTRY_V2_SIZE);
        headers.value("offsetof(struct efa_admin_aq_entry, request_payload)", payload_offset(AQ_ENTRY_SIZE));
        headers.value(
            "offsetof(struct efa_admin_aq_entry_v2, request_payload)",
            payload_offset(AQ_ENTRY_V2_SIZE),
        );
        headers.value("offsetof(struct efa_admin_aq_common_desc_v2, checksum)", CHECKSUM_OFFSET);
        headers.value("offsetof(struct efa_admin_acq_common_desc, checksum)", CHECKSUM_OFFSET);
        layout!(headers, AqCommonDesc, "struct efa_admin_aq_common_desc", [command_id, opcode, flags]);
        masks!(
            headers,
            AqCommonDesc,
            "EFA_ADMIN_AQ_COMMON_DESC",
            [COMMAND_ID, PHASE, CTRL_DATA, CTRL_DATA_INDIRECT]
        );
        layout!(headers, CtrlBuffInfo, "struct efa_admin_ctrl_buff_info", [length, address]);

        layout!(headers, AcqEntry, "struct efa_admin_acq_entry", [response_specific_data]);
        fields!(headers, AcqEntry, "struct efa_admin_acq_common_desc", [command, status, flags, checksum]);
        masks!(headers, AcqEntry, "EFA_ADMIN_ACQ_COMMON_DESC", [PHASE]);

        let common = "struct efa_admin_aenq_common_desc";
        layout!(headers, AenqEntry, "struct efa_admin_aenq_entry", [inline_data_w4]);
        fields!(headers, AenqEntry, "struct efa_admin_aenq_common_desc", [group, syndrome, flags]);
        address_at(headers, common, ["timestamp_low", "timestamp_high"], offset_of!(AenqEntry, timestamp));
        masks!(headers, AenqEntry, "EFA_ADMIN_AENQ_COMMON_DESC", [PHASE]);

        layout!(headers, Eqe, "struct efa_admin_eqe", [common, cqn = "u.comp_event.cqn"]);
        masks!(headers, Eqe, "EFA_ADMIN_EQE", [PHASE]);
    });
}

#[test]
fn commands_match() {
    check(|headers| {
        layout!(
            headers,
            CreateQpCmd,
            "struct efa_admin_create_qp_cmd",
            [
                pd,
                qp_type,
                flags,
                sq_base_addr,
                rq_base_addr,
                send_cq_idx,
                recv_cq_idx,
                sq_l_key,
                rq_l_key,
                send_queue_ring_size = "qp_alloc_size.send_queue_ring_size",
                send_queue_depth = "qp_alloc_size.send_queue_depth",
                recv_queue_ring_size = "qp_alloc_size.recv_queue_ring_size",
                recv_queue_depth = "qp_alloc_size.recv_queue_depth",
                uar,
                sl
            ]
        );
        layout!(
            headers,
            ModifyQpCmd,
            "struct efa_admin_modify_qp_cmd",
            [
                modify_mask,
                qp_handle,
                qp_state,
                cur_qp_state,
                qkey,
                sq_psn,
                sq_drained_async_notify,
                rnr_retry
            ]
        );
        layout!(headers, CreateAhCmd, "struct efa_admin_create_ah_cmd", [dest_addr, pd]);
        layout!(headers, DestroyAhCmd, "struct efa_admin_destroy_ah_cmd", [ah, pd]);
        layout!(
            headers,
            RegMrCmd,
            "struct efa_admin_reg_mr_cmd",
            [pd, pbl, mr_length, flags, permissions, page_num, iova]
        );
        layout!(headers, AllocMrCmd, "struct efa_admin_alloc_mr_cmd", [pd, max_pages]);
        layout!(
            headers,
            CreateCqCmd,
            "struct efa_admin_create_cq_cmd",
            [cq_caps_1, cq_caps_2, sub_cq_depth, eqn, cq_ba, l_key, num_sub_cqs, uar]
        );
        layout!(
            headers,
            CreateEqCmd,
            "struct efa_admin_create_eq_cmd",
            [depth, msix_vec, caps, ba, event_bitmask]
        );
        layout!(headers, CreateEventCounterCmd, "struct efa_admin_create_event_counter_cmd", [uar, paddr]);
        layout!(
            headers,
            AttachDetachEventCounterCmd,
            "struct efa_admin_attach_detach_event_counter_cmd",
            [cntr_handle, attach_type, qp_handle = "u.qp_events.qp_handle", events = "u.qp_events.events"]
        );
        layout!(
            headers,
            ModifyEventCounterCmd,
            "struct efa_admin_modify_event_counter_cmd",
            [cntr_handle, operation, value]
        );
        layout!(
            headers,
            AqGetStatsCmd,
            "struct efa_admin_aq_get_stats_cmd",
            [control_buffer, r#type = "type", scope, scope_modifier]
        );
        fields!(
            headers,
            FeatureCmd,
            "struct efa_admin_get_feature_cmd",
            [control_buffer, feature_id = "feature_common.feature_id"]
        );
        fields!(
            headers,
            FeatureCmd,
            "struct efa_admin_set_feature_cmd",
            [control_buffer, feature_id = "feature_common.feature_id", aenq = "u.aenq"]
        );
        field_at(headers, "struct efa_admin_host_info", "os_dist_str", 0, OS_DIST_STR_SIZE);
    });
}

#[test]
fn responses_match() {
    check(|headers| {
        response!(
            headers,
            CreateQpResp,
            "struct efa_admin_create_qp_resp",
            [
                qp_handle,
                qp_num,
                send_sub_cq_idx,
                recv_sub_cq_idx,
                sq_db_offset,
                rq_db_offset,
                llq_descriptors_offset
            ]
        );
        response!(
            headers,
            QueryQpResp,
            "struct efa_admin_query_qp_resp",
            [qp_state, qkey, sq_psn, sq_draining, rnr_retry]
        );
        response!(
            headers,
            RegMrResp,
            "struct efa_admin_reg_mr_resp",
            [l_key, r_key, validity, recv_ic_id, rdma_read_ic_id, rdma_recv_ic_id]
        );
        response!(
            headers,
            CreateCqResp,
            "struct efa_admin_create_cq_resp",
            [cq_idx, sub_cq_actual_depth, db_offset, flags]
        );
        let start = offset_of!(AcqEntry, response_specific_data);
        for (key, offset) in
            [("l_key", offset_of!(RegMrResp, l_key)), ("r_key", offset_of!(RegMrResp, r_key))]
        {
            field_at(headers, "struct efa_admin_alloc_mr_resp", key, start + offset, size_of::<Key>());
        }
        headers.value("offsetof(struct efa_admin_get_feature_resp, u)", start);
        headers.value("offsetof(struct efa_admin_acq_get_stats_resp, u)", start);
    });
}

#[test]
fn a_bare_number_stands_for_the_first_field() {
    check(|headers| {
        let response = offset_of!(AcqEntry, response_specific_data);
        for (theirs, field, offset, size) in [
            ("alloc_pd_resp", "pd", response, size_of::<PdNumber>()),
            ("alloc_uar_resp", "uar", response, size_of::<UarNumber>()),
            ("create_ah_resp", "ah", response, size_of::<AhNumber>()),
            ("create_eq_resp", "eqn", response, size_of::<EqNumber>()),
            ("create_event_counter_resp", "cntr_handle", response, size_of::<u32>()),
            ("dealloc_pd_cmd", "pd", 0, size_of::<PdNumber>()),
            ("dealloc_uar_cmd", "uar", 0, size_of::<UarNumber>()),
            ("dereg_mr_cmd", "l_key", 0, size_of::<Key>()),
            ("destroy_cq_cmd", "cq_idx", 0, size_of::<CqNumber>()),
            ("destroy_eq_cmd", "eqn", 0, size_of::<EqNumber>()),
            ("destroy_event_counter_cmd", "cntr_handle", 0, size_of::<u32>()),
            ("destroy_qp_cmd", "qp_handle", 0, size_of::<u32>()),
            ("query_qp_cmd", "qp_handle", 0, size_of::<u32>()),
        ] {
            field_at(headers, &format!("struct efa_admin_{theirs}"), field, offset, size);
        }
    });
}

#[test]
fn features_match() {
    check(|headers| {
        layout!(
            headers,
            FeatureDeviceAttrDesc,
            "struct efa_admin_feature_device_attr_desc",
            [
                supported_features,
                page_size_cap,
                fw_version,
                admin_api_version,
                device_version,
                db_bar,
                phys_addr_width,
                virt_addr_width,
                device_caps,
                max_rdma_size,
                guid,
                max_link_speed_gbps
            ]
        );
        layout!(
            headers,
            FeatureQueueAttrDesc1,
            "struct efa_admin_feature_queue_attr_desc_1",
            [
                max_qp,
                max_sq_depth,
                inline_buf_size,
                max_rq_depth,
                max_cq,
                max_cq_depth,
                sub_cqs_per_cq,
                min_sq_depth,
                max_wr_send_sges,
                max_wr_recv_sges,
                max_mr,
                max_mr_pages,
                max_pd,
                max_ah,
                max_llq_size,
                max_wr_rdma_sges,
                max_tx_batch
            ]
        );
        layout!(
            headers,
            FeatureQueueAttrDesc2,
            "struct efa_admin_feature_queue_attr_desc_2",
            [
                inline_buf_size_ex,
                supported_event_counter_qp_events,
                max_event_counters,
                event_counter_max_val
            ]
        );
        layout!(
            headers,
            FeatureAenqDesc,
            "struct efa_admin_feature_aenq_desc",
            [supported_groups, enabled_groups]
        );
        layout!(headers, FeatureNetworkAttrDesc, "struct efa_admin_feature_network_attr_desc", [addr, mtu]);
        layout!(
            headers,
            EventQueueAttrDesc,
            "struct efa_admin_event_queue_attr_desc",
            [max_eq, max_eq_depth, event_bitmask]
        );
    });
}

#[test]
fn the_bits_of_commands_and_responses_match() {
    check(|headers| {
        masks!(headers, CreateQpCmd, "EFA_ADMIN_CREATE_QP_CMD", [UNSOLICITED_WRITE_RECV, SQ_64_BIT_REQ_ID]);
        masks!(
            headers,
            ModifyQpCmd,
            "EFA_ADMIN_MODIFY_QP_CMD",
            [QP_STATE, CUR_QP_STATE, QKEY, SQ_PSN, SQ_DRAINED_ASYNC_NOTIFY, RNR_RETRY]
        );
        masks!(headers, RegMrCmd, "EFA_ADMIN_REG_MR_CMD", [PHYS_PAGE_SIZE_SHIFT, MEM_ADDR_PHY_MODE_EN]);
        masks!(headers, RegMrResp, "EFA_ADMIN_REG_MR_RESP", [RECV_IC_ID, RDMA_READ_IC_ID, RDMA_RECV_IC_ID]);
        masks!(
            headers,
            CreateCqCmd,
            "EFA_ADMIN_CREATE_CQ_CMD",
            [INTERRUPT_MODE_ENABLED, CQ_ENTRY_SIZE_WORDS, SET_SRC_ADDR, SQ_COMP_64_BIT_REQ_ID]
        );
        masks!(headers, CreateCqResp, "EFA_ADMIN_CREATE_CQ_RESP", [DB_VALID]);
        masks!(headers, CreateEqCmd, "EFA_ADMIN_CREATE_EQ_CMD", [COMPLETION_EVENTS]);
        masks!(
            headers,
            FeatureDeviceAttrDesc,
            "EFA_ADMIN_FEATURE_DEVICE_ATTR_DESC",
            [
                RDMA_READ,
                RNR_RETRY,
                DATA_POLLING_128,
                RDMA_WRITE,
                UNSOLICITED_WRITE_RECV,
                EVENT_COUNTERS,
                SQ_64_BIT_REQ_ID
            ]
        );
        for (name, right) in Access::all().iter_names() {
            headers.value(&format!("EFA_ADMIN_REG_MR_CMD_{name}_ENABLE_MASK"), right.bits());
            headers.value(&format!("EFA_IO_FAST_MR_REG_REQ_{name}_ENABLE_MASK"), right.bits());
        }
        for (name, event) in QpEvents::all().iter_names() {
            let name = name.replace("RECEIVE", "RECV");
            let name =
                name.strip_suffix("_ERROR").map_or(format!("{name}_COMP"), |it| format!("{it}_COMP_ERR"));
            headers.value(&format!("EFA_ADMIN_EVENT_COUNTER_ATTACH_QP_EVENTS_{name}_MASK"), event.bits());
            headers.value(&format!("EFA_ADMIN_FEATURE_QUEUE_ATTR_DESC_2_{name}_MASK"), event.bits());
        }
    });
}

#[test]
fn statistics_have_their_order_and_their_names_in_sysfs() {
    check(|headers| {
        for &stats_type in StatsType::VARIANTS {
            let theirs = format!("struct efa_admin{}_stats", c_suffix(stats_type).to_lowercase());
            for (index, &counter) in stats_type.counters().iter().enumerate() {
                let field = <&str>::from(counter).trim_start_matches("rdma_");
                field_at(headers, &theirs, field, index * size_of::<u64>(), size_of::<u64>());
            }
        }
    });
    let verbs = source("efa_verbs.c");
    for name in Counter::VARIANTS.iter().map(<&str>::from) {
        assert!(verbs.contains(&format!("{name:?})")), "efa.ko has no counter {name}");
    }
}

#[test]
fn work_queue_entries_match() {
    const ADDRESS: [&str; 2] = ["buf_addr_lo", "buf_addr_hi"];
    check(|headers| {
        headers.value("sizeof(struct efa_io_tx_wqe)", io::NARROW_WQE);
        headers.value("offsetof(struct efa_io_tx_wqe, data)", offset_of!(TxWqe, data));
        headers.value("EFA_IO_TX_DESC_NUM_BUFS", io::NUM_BUFS);
        headers.value("EFA_IO_TX_DESC_NUM_RDMA_BUFS", io::NUM_RDMA_BUFS);
        layout!(
            headers,
            TxMetaDesc,
            "struct efa_io_tx_meta_desc",
            [
                req_id,
                ctrl1,
                ctrl2,
                dest_qp_num,
                length,
                immediate_data,
                ah,
                ctrl3,
                reserved,
                qkey,
                reserved2,
                req_id_ex
            ]
        );
        masks!(
            headers,
            TxMetaDesc,
            "EFA_IO_TX_META_DESC",
            [
                OP_TYPE,
                HAS_IMM,
                INLINE_MSG,
                META_EXTENSION,
                META_DESC,
                PHASE,
                FIRST,
                LAST,
                COMP_REQ,
                PROCESSING_HINTS
            ]
        );

        layout!(headers, TxBufDesc, "struct efa_io_tx_buf_desc", [length, key = "lkey"]);
        layout!(headers, TxBufDesc, "struct efa_io_remote_mem_addr", [length, key = "rkey"]);
        address_at(headers, "struct efa_io_tx_buf_desc", ADDRESS, offset_of!(TxBufDesc, address));
        address_at(headers, "struct efa_io_remote_mem_addr", ADDRESS, offset_of!(TxBufDesc, address));
        headers.value("offsetof(struct efa_io_rdma_req, local_mem)", size_of::<TxBufDesc>());

        layout!(
            headers,
            FastMrRegReq,
            "struct efa_io_fast_mr_reg_req",
            [lkey, permissions, flags, iova, mr_length, pbl]
        );
        fields!(headers, FastMrRegReq, "struct efa_io_fast_mr_inv_req", [lkey]);
        masks!(headers, FastMrRegReq, "EFA_IO_FAST_MR_REG_REQ", [PHYS_PAGE_SIZE_SHIFT]);
        headers.value(
            "IN_FIELD(EFA_IO_FAST_MR_REG_REQ_PBL_MODE_MASK, EFA_IO_FRWR_DIRECT_PBL)",
            FastMrRegReq::DIRECT_PBL,
        );

        layout!(headers, RxDesc, "struct efa_io_rx_desc", [req_id, length, lkey_ctrl]);
        address_at(headers, "struct efa_io_rx_desc", ADDRESS, offset_of!(RxDesc, address));
        masks!(headers, RxDesc, "EFA_IO_RX_DESC", [FIRST, LAST]);
        headers.value("EFA_IO_RX_DESC_LKEY_MASK", !(RxDesc::RESERVED | RxDesc::FIRST | RxDesc::LAST));
        headers.value("EFA_IO_RX_DESC_LKEY_MASK + 1", 1 << Key::BITS);
        headers.value("EFA_IO_TX_BUF_DESC_LKEY_MASK + 1", 1 << Key::BITS);
    });
}

#[test]
fn completion_queue_entries_match() {
    check(|headers| {
        headers.value("sizeof(struct efa_io_rx_cdesc)", Cqe::NARROW);
        headers.value("sizeof(struct efa_io_rx_cdesc_ex)", Cqe::WIDE);
        fields!(headers, Cqe, "struct efa_io_cdesc_common", [req_id, status, flags, qp_num]);
        fields!(headers, Cqe, "struct efa_io_rx_cdesc", [length, ah, src_qp_num, imm]);
        layout!(headers, Cqe, "struct efa_io_rx_cdesc_ex", [extension = "u.src_addr"]);
        headers
            .value("offsetof(struct efa_io_rx_cdesc_ex, u.rdma_write.length_hi)", offset_of!(Cqe, extension));
        fields!(
            headers,
            Cqe,
            "struct efa_io_tx_cdesc",
            [length = "req_id_ex.w[0]", ah = "req_id_ex.w[1]", src_qp_num = "req_id_ex.w[2]"]
        );
        masks!(headers, Cqe, "EFA_IO_CDESC_COMMON", [PHASE, HAS_IMM, OP_TYPE, UNSOLICITED]);
        headers.value("__builtin_ctzll(EFA_IO_CDESC_COMMON_OP_TYPE_MASK)", Cqe::OP_TYPE_SHIFT);
        headers.value("IN_FIELD(EFA_IO_CDESC_COMMON_Q_TYPE_MASK, EFA_IO_SEND_QUEUE)", Cqe::SEND_QUEUE);
        headers.value("IN_FIELD(EFA_IO_CDESC_COMMON_Q_TYPE_MASK, EFA_IO_RECV_QUEUE)", Cqe::RECV_QUEUE);
    });
}

/// These macros are in no header, so they are cut out of the C files.
#[test]
fn bars_and_page_lists_match_the_drivers_private_macros() {
    let code = (source("efa_main.c") + &source("efa_verbs.c")).replace("\\\n", "");
    let macros: String = code.split_inclusive('\n').filter(|line| line.starts_with("#define EFA_")).collect();
    check_with(&format!("#define efa_com_ctrl_buff_info efa_admin_ctrl_buff_info\n{macros}"), |headers| {
        headers.value("EFA_REG_BAR", REGISTER_BAR);
        headers.value("EFA_MEM_BAR", RING_BAR);
        headers.value("EFA_CHUNK_PAYLOAD_SIZE / EFA_CHUNK_PAYLOAD_PTR_SIZE", PAGES_PER_LIST_PAGE);
        headers.value("EFA_PTRS_PER_CHUNK", Chunk::POINTERS);
        headers.value("EFA_CHUNK_USED_SIZE", size_of::<Chunk>());
    });
}
