//! Whether a group can be left without harm to its other ranks.

use crate::group::Group;

impl Group {
    /// Whether the GPU has finished all the group's calls, or does so within a moment.
    pub fn is_gpu_idle(&self) -> bool {
        self.usable_epoch().is_ok_and(|epoch| epoch.gpu.is_idle())
    }
}
