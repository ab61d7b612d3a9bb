//! Runs the steps of a job in order, until a step would have to wait.

use super::executor::Executor;
use super::links::Links;
use super::run::{Obstacle, Run, Stop};
use super::step::StepOnTile;
use crate::control::World;
use crate::plan::Step;
use crate::transport::Header;

impl Run {
    /// Runs as many steps as it can, and sets `progressed` if any ran. Succeeds once the job is done.
    pub(super) fn poll(
        &mut self,
        executor: &mut Executor,
        progressed: &mut bool,
    ) -> Result<(), Stop> {
        let Executor {
            world,
            links,
            workspace,
            ranks_per_core,
            ..
        } = executor;
        while let Some((step, tile_index)) = self.cursor.current(&self.job.plan, self.tiling.tiles)
        {
            let chunk = step.chunks()[0];
            let tile = match step.chunks() {
                [_] => self.job.tile(self.tiling, chunk, tile_index),
                chunks => self.job.joined_tile(self.tiling, chunks, tile_index),
            };
            if let Some(tile) = tile {
                let header = &Header::new(
                    self.job.number,
                    chunk,
                    tile_index,
                    self.job.signature(self.signature, tile),
                );
                let step_on_tile = StepOnTile {
                    run: self,
                    world,
                    step,
                    chunk,
                    tile_index,
                    tile,
                    header,
                };
                match step_on_tile.run(links, workspace) {
                    Ok(()) => {
                        *progressed = true;
                        self.spins_for_messages = *ranks_per_core <= 1;
                    }
                    Err(Stop::At(Obstacle { peer, .. }))
                        if links.get(peer).is_none() && self.open_links(peer, world, links)? =>
                    {
                        continue;
                    }
                    Err(Stop::At(obstacle)) => {
                        self.obstacle = obstacle;
                        self.spins_for_messages = false;
                        return Err(Stop::At(obstacle));
                    }
                    Err(Stop::Failed) => return Err(Stop::Failed),
                }
            }
            self.cursor.advance();
        }
        Ok(())
    }

    /// Asks for all the plan's links at once, so that they are made side by side. Says whether the one to
    /// `wanted` is there now.
    #[cold]
    fn open_links(&self, wanted: usize, world: &World, links: &mut Links) -> Result<bool, Stop> {
        for peer in self.job.plan.steps().iter().flat_map(Step::peers) {
            if let Err(error) = links.open(world, peer) {
                world.fail(error);
                return Err(Stop::Failed);
            }
        }
        Ok(links.get(wanted).is_some())
    }
}
