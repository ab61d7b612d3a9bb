//! Starting and ending groups.

use crate::nccl::group;

api!(
    fn ncclGroupStart() {
        group::start();
        Ok(())
    }

    fn ncclGroupEnd() {
        group::end()
    }
);
