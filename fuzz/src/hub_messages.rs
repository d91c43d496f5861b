//! Any datagrams from two clients. The hub goes on serving, and keeps nothing of theirs once they have left.

use softefa_fabric::control::Client;
use softefa_fabric::topology::{FabricDir, NodeName};
use softefa_hub::fuzzing::FuzzClient;
use softefa_hub::{Hub, HubConfig, NoFiles};

use crate::input::Input;

pub fn run(bytes: &[u8]) {
    let (directory, mut input) = (crate::scratch_directory(), Input::new(bytes));
    let fabric = FabricDir::new(directory.path());
    let _hub = Hub::start(&fabric, NoFiles, &HubConfig::default()).unwrap();
    let (mut clients, requests) =
        ([(); 2].map(|()| FuzzClient::connect(&fabric).unwrap()), FuzzClient::requests());
    clients[0].attach(NodeName::numbered(1)).unwrap();
    for _ in 0..input.below(32) {
        // It hangs up on what it cannot parse.
        let _ = clients[input.below(2)].say(&input.variant_of(&requests));
    }
    drop(clients);
    let mut witness = Client::connect(&fabric).unwrap();
    assert!(witness.processes().unwrap().is_empty());
    witness.rules().unwrap();
    assert!(witness.snapshot().unwrap().iter().enumerate().all(|(index, it)| it.card.id.index() == index));
}
