//! Any stream from a host that has the key. It cannot displace this host's node, or garble the counts.

use softefa_fabric::link::impostor::Impostor;
use softefa_fabric::{FabricDir, NodeName};

use crate::input::Input;

pub fn run(bytes: &[u8]) {
    let (directory, mut input) = (crate::scratch_directory(), Input::new(bytes));
    let mut host = Impostor::new(&FabricDir::new(directory.path())).unwrap();
    let messages = host.messages();
    assert!(input.one_in(16) || host.say(&messages[0]));
    for _ in 0..input.below(100) {
        let mut message = input.variant_of(&messages);
        if !input.one_in(16)
            && let Some((lengths, rest)) = message.split_first_chunk_mut::<8>()
        {
            // Its length may have changed.
            let own = rest.len().saturating_sub(lengths[4].into()) as u32;
            lengths[..4].copy_from_slice(&own.to_le_bytes());
        }
        let (first, second) = message.split_at(input.below(message.len()));
        if !(host.say(first) && host.say(second)) {
            break;
        }
    }
    let tally = host.victims_tally();
    assert_eq!((&tally[0].card.node, &tally[0].card.host), (&NodeName::numbered(0), &None));
    for (index, other) in tally.iter().enumerate().skip(1) {
        assert!(
            other.card.id.index() == index
                && other.card.host.is_some()
                && other.card.node != tally[0].card.node
        );
        assert!(other.served.values().flatten().map(|it| it.operations).sum::<u64>() <= 2);
    }
}
