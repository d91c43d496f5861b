//! What the card says about itself: its attributes and its statistics.

use strum::VariantArray;

use super::commands::{Response, respond};
use super::events::MAX_EQ_DEPTH;
use super::registers::DMA_ADDRESS_BITS;
use super::{Bus, PciDevice};
use crate::abi::admin::{Feature, FeatureCommand, NOTIFICATION_GROUPS};
use crate::abi::{Counter, QpEvents, admin};
use crate::error::{AdminError, require, require_support};
use crate::platform::{Address, read_value};
use crate::profile::Profile;

fn feature_of(command: FeatureCommand) -> Result<Feature, AdminError> {
    let feature = Feature::from_repr(command.feature).ok_or(AdminError::Unsupported("such a feature"))?;
    tracing::debug!("feature {feature:?}");
    Ok(feature)
}

impl PciDevice {
    pub(super) fn get_feature(&self, command: FeatureCommand) -> Result<Response, AdminError> {
        let profile = self.card.profile();
        Ok(match feature_of(command)? {
            Feature::DeviceAttributes => respond(self.device_attributes()),
            Feature::QueueAttributes => respond(queue_attributes(profile)),
            Feature::MoreQueueAttributes => {
                let mut attributes = admin::MoreQueueAttributes {
                    max_inline_wide: profile.max_inline_wide,
                    ..Default::default()
                };
                if profile.capabilities.event_counters {
                    attributes.counter_events = QpEvents::all().bits();
                    attributes.max_counters = profile.max_event_counters;
                    attributes.max_count = Profile::MAX_COUNT;
                }
                respond(attributes)
            }
            Feature::NetworkAttributes => {
                respond(admin::NetworkAttributes { gid: self.card.gid, mtu: profile.mtu })
            }
            Feature::Aenq => {
                respond(admin::Groups { supported: NOTIFICATION_GROUPS, enabled: self.aenq.enabled_groups })
            }
            Feature::EventQueueAttributes => respond(admin::EventQueueAttributes {
                max_eq: Profile::MAX_EQ.into(),
                max_depth: MAX_EQ_DEPTH,
                events: 1,
            }),
            // Zeros keep the driver's own time limits.
            Feature::Hints => respond(()),
            Feature::HostInfo => {
                return Err(AdminError::Unsupported("a way to read the host's own information"));
            }
        })
    }

    pub(super) fn set_feature(&mut self, bus: &impl Bus, command: FeatureCommand) -> Result<(), AdminError> {
        match feature_of(command)? {
            Feature::Aenq => {
                let groups = command.groups.enabled;
                require(groups & !NOTIFICATION_GROUPS == 0, "set of notification groups", groups)?;
                self.aenq.enabled_groups = groups;
            }
            Feature::HostInfo => {
                let release: [u8; 128] = read_value(bus.memory(), Address::host(command.buffer.address))?;
                let release = release.split(|&byte| byte == 0).next().unwrap_or_default();
                tracing::debug!("the host runs {}", release.escape_ascii());
            }
            _ => return Err(AdminError::Unsupported("a way to set that feature")),
        }
        Ok(())
    }

    fn device_attributes(&self) -> admin::DeviceAttributes {
        let profile = self.card.profile();
        let has = profile.capabilities;
        let capabilities = [
            (0, has.rdma_read),
            (1, has.rnr_retry),
            (2, has.ordered_blocks),
            (3, has.rdma_write),
            (4, has.unsolicited_write_recv),
            (5, has.event_counters),
            (10, has.long_request_ids),
        ];
        admin::DeviceAttributes {
            features: Feature::VARIANTS.iter().map(|&feature| 1 << feature as u8).sum(),
            page_sizes: Profile::PAGE_SIZES,
            admin_api: 1,
            doorbell_bar: admin::DOORBELL_BAR as u16,
            physical_address_bits: DMA_ADDRESS_BITS,
            virtual_address_bits: 64,
            capabilities: capabilities.into_iter().map(|(bit, set)| u32::from(set) << bit).sum(),
            max_rdma_size: profile.max_rdma_size,
            guid: self.guid.to_be_bytes(),
            link_gbps: profile.link_gbps,
            ..Default::default()
        }
    }

    pub(super) fn get_statistics(
        &self,
        bus: &impl Bus,
        command: admin::GetStats,
    ) -> Result<Response, AdminError> {
        use Counter::*;
        require_support(command.scope != 0, false, "statistics of one queue")?;
        let counters: &[_] = match command.kind {
            0 => &[TxBytes, TxPkts, RxBytes, RxPkts, RxDrops],
            1 => &[SendBytes, SendWrs, RecvBytes, RecvWrs],
            2 => &[RdmaReadWrs, RdmaReadBytes, RdmaReadWrErr, RdmaReadRespBytes],
            3 => &[RdmaWriteWrs, RdmaWriteBytes, RdmaWriteWrErr, RdmaWriteRecvBytes],
            4 => &[
                RetransBytes,
                RetransPkts,
                RetransTimeoutEvents,
                UnresponsiveRemoteEvents,
                ImpairedRemoteConnEvents,
            ],
            _ => return Err(AdminError::Unsupported("such statistics")),
        };
        Ok(respond(std::array::from_fn::<_, 5, _>(|index| {
            counters.get(index).map_or(0, |&counter| bus.total(counter))
        })))
    }
}

fn queue_attributes(profile: &Profile) -> admin::QueueAttributes {
    admin::QueueAttributes {
        max_qp: profile.max_qp,
        max_sq_depth: profile.max_sq_depth,
        max_inline: profile.max_inline.into(),
        max_rq_depth: profile.max_rq_depth,
        max_cq: profile.max_cq,
        max_cq_depth: profile.max_cq_depth,
        sub_cqs_per_cq: 1,
        min_sq_depth: 0,
        max_sq_sge: profile.max_sq_sge,
        max_rq_sge: profile.max_rq_sge,
        max_mr: profile.max_mr,
        max_mr_pages: profile.max_mr_pages.try_into().unwrap_or(u32::MAX),
        max_pd: profile.max_pd,
        max_ah: profile.max_ah,
        max_llq_size: profile.max_llq_size,
        max_rdma_sge: 1,
        max_tx_batch: 0,
    }
}
