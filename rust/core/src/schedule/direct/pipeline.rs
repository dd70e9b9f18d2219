//! Runs a long call's stages within a host beside those between hosts, piece by piece.

use super::stage::Stage;

/// The stages for one piece of a call.
pub(super) struct Piece {
    pub before: Vec<Stage>,
    pub network: Vec<Stage>,
    pub after: Vec<Stage>,
}

/// While a piece is on the network, the host finishes the last one and prepares the next. So
/// neighbouring pieces must not share workspace.
pub(super) fn overlap(pieces: Vec<Piece>, stages: &mut Vec<Stage>) {
    let mut rounds = vec![(Vec::new(), Vec::new()); pieces.len() + 2];
    for (index, Piece { before, network, after }) in pieces.into_iter().enumerate() {
        rounds[index].1.extend(before);
        rounds[index + 1].0 = network;
        rounds[index + 2].1 = after;
    }
    for (network, host) in rounds {
        if network.is_empty() || host.is_empty() {
            stages.extend(network.into_iter().chain(host));
        } else {
            stages.push(Stage::Beside { network, host });
        }
    }
}
