//! What the card says about itself: its attributes and its statistics.

use az::Az;
use strum::VariantArray;

use super::commands::{Response, respond};
use super::events::MAX_EQ_DEPTH;
use super::registers::DMA_ADDRESS_BITS;
use super::{Bus, PciDevice};
use crate::abi::admin::{AenqGroup, Feature, FeatureCmd, ResponseData, StatsScope, StatsType};
use crate::abi::{QpEvents, admin, io};
use crate::error::{AdminError, require, require_support};
use crate::platform::{Address, read_value};
use crate::profile::Profile;

fn feature_of(command: FeatureCmd) -> Result<Feature, AdminError> {
    let feature = Feature::from_repr(command.feature_id).ok_or(AdminError::Unsupported("such a feature"))?;
    tracing::debug!("feature {feature:?}");
    Ok(feature)
}

impl PciDevice {
    pub(super) fn get_feature(&self, command: FeatureCmd) -> Result<Response, AdminError> {
        let profile = self.card.profile();
        Ok(match feature_of(command)? {
            Feature::DeviceAttr => respond(self.device_attributes()),
            Feature::QueueAttr1 => respond(queue_attributes(profile)),
            Feature::QueueAttr2 => {
                let mut attributes = admin::FeatureQueueAttrDesc2 {
                    inline_buf_size_ex: profile.max_inline_wide,
                    ..Default::default()
                };
                if profile.capabilities.event_counters {
                    attributes.supported_event_counter_qp_events = QpEvents::all().bits();
                    attributes.max_event_counters = profile.max_event_counters;
                    attributes.event_counter_max_val = Profile::MAX_COUNT;
                }
                respond(attributes)
            }
            Feature::NetworkAttr => {
                respond(admin::FeatureNetworkAttrDesc { addr: self.card.gid, mtu: profile.mtu })
            }
            Feature::AenqConfig => respond(admin::FeatureAenqDesc {
                supported_groups: AenqGroup::ALL,
                enabled_groups: self.aenq.enabled_groups,
            }),
            Feature::EventQueueAttr => respond(admin::EventQueueAttrDesc {
                max_eq: Profile::MAX_EQ.into(),
                max_eq_depth: MAX_EQ_DEPTH,
                event_bitmask: admin::CreateEqCmd::COMPLETION_EVENTS,
            }),
            // Hints of zero tell the driver to keep its own timeouts.
            Feature::HwHints => respond(()),
            Feature::HostInfo => {
                return Err(AdminError::Unsupported("a way to read the host's own information"));
            }
        })
    }

    pub(super) fn set_feature(&mut self, bus: &impl Bus, command: FeatureCmd) -> Result<(), AdminError> {
        match feature_of(command)? {
            Feature::AenqConfig => {
                let groups = command.aenq.enabled_groups;
                require(groups & !AenqGroup::ALL == 0, "set of notification groups", groups)?;
                self.aenq.enabled_groups = groups;
            }
            Feature::HostInfo => {
                let release: [u8; admin::OS_DIST_STR_SIZE] =
                    read_value(bus.memory(), Address::host(command.control_buffer.address))?;
                let release = release.split(|&byte| byte == 0).next().unwrap_or_default();
                tracing::debug!("the host runs {}", release.escape_ascii());
            }
            _ => return Err(AdminError::Unsupported("a way to set that feature")),
        }
        Ok(())
    }

    fn device_attributes(&self) -> admin::FeatureDeviceAttrDesc {
        use admin::FeatureDeviceAttrDesc as Attr;

        let profile = self.card.profile();
        let has = profile.capabilities;
        let capabilities = [
            (Attr::RDMA_READ, has.rdma_read),
            (Attr::RNR_RETRY, has.rnr_retry),
            (Attr::DATA_POLLING_128, has.ordered_blocks),
            (Attr::RDMA_WRITE, has.rdma_write),
            (Attr::UNSOLICITED_WRITE_RECV, has.unsolicited_write_recv),
            (Attr::EVENT_COUNTERS, has.event_counters),
            (Attr::MR_RELAXED_ORDERING, has.relaxed_ordering),
            (Attr::SQ_64_BIT_REQ_ID, has.long_request_ids),
        ];
        admin::FeatureDeviceAttrDesc {
            supported_features: Feature::VARIANTS.iter().map(|&feature| 1 << feature as u8).sum(),
            page_size_cap: Profile::PAGE_SIZES,
            admin_api_version: 1,
            db_bar: admin::DOORBELL_BAR.az(),
            phys_addr_width: DMA_ADDRESS_BITS,
            virt_addr_width: 64,
            device_caps: capabilities.into_iter().filter_map(|(bit, is_set)| is_set.then_some(bit)).sum(),
            max_rdma_size: profile.max_rdma_size,
            guid: self.guid.to_be_bytes(),
            max_link_speed_gbps: profile.link_gbps,
            ..Default::default()
        }
    }

    pub(super) fn get_statistics(
        &self,
        bus: &impl Bus,
        command: admin::AqGetStatsCmd,
    ) -> Result<Response, AdminError> {
        require_support(command.scope != StatsScope::All as u8, false, "statistics of one queue")?;
        let stats_type =
            StatsType::from_repr(command.r#type).ok_or(AdminError::Unsupported("such statistics"))?;
        let mut values = ResponseData::default();
        for (value, &counter) in values.iter_mut().zip(stats_type.counters()) {
            *value = bus.total(counter);
        }
        Ok(respond(values))
    }
}

fn queue_attributes(profile: &Profile) -> admin::FeatureQueueAttrDesc1 {
    admin::FeatureQueueAttrDesc1 {
        max_qp: profile.max_qp,
        max_sq_depth: profile.max_sq_depth,
        inline_buf_size: profile.max_inline.into(),
        max_rq_depth: profile.max_rq_depth,
        max_cq: profile.max_cq,
        max_cq_depth: profile.max_cq_depth,
        sub_cqs_per_cq: profile.sub_cqs,
        min_sq_depth: profile.least_sq_depth(),
        max_wr_send_sges: profile.max_sq_sge,
        max_wr_recv_sges: profile.max_rq_sge,
        max_mr: profile.max_mr,
        max_mr_pages: profile.max_mr_pages.try_into().unwrap_or(u32::MAX),
        max_pd: profile.max_pd,
        max_ah: profile.max_ah,
        max_llq_size: profile.max_llq_size,
        max_wr_rdma_sges: io::NUM_RDMA_BUFS,
        max_tx_batch: profile.max_tx_batch,
    }
}
