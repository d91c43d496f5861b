//! Any stream from a host that has the key. It cannot displace this host's node, or garble the counts.

use az::Az;
use softefa_fabric::topology::{FabricDir, NodeName};
use softefa_hub::fuzzing::FuzzHost;

use crate::input::Input;

pub fn run(bytes: &[u8]) {
    let (directory, mut input) = (crate::scratch_directory(), Input::new(bytes));
    let mut platform = FuzzHost::new(&FabricDir::new(directory.path())).unwrap();
    let messages = platform.messages();
    assert!(input.one_in(16) || platform.say(&messages[0]));
    for _ in 0..input.below(100) {
        let mut message = input.variant_of(&messages);
        if !input.one_in(16)
            && let Some((lengths, rest)) = message.split_first_chunk_mut::<8>()
        {
            // Its length may have changed.
            let own = rest.len().saturating_sub(lengths[4].into()).az::<u32>();
            lengths[..4].copy_from_slice(&own.to_le_bytes());
        }
        let (first, second) = message.split_at(input.below(message.len()));
        if !(platform.say(first) && platform.say(second)) {
            break;
        }
    }
    let snapshot = platform.victims_snapshot();
    assert_eq!((&snapshot[0].card.node, &snapshot[0].card.host), (&NodeName::numbered(0), &None));
    for (index, other) in snapshot.iter().enumerate().skip(1) {
        assert!(
            other.card.id.index() == index
                && other.card.host.is_some()
                && other.card.node != snapshot[0].card.node
        );
        assert!(other.served.values().flatten().map(|it| it.operations).sum::<u64>() <= 2);
    }
}
