// The kernel that runs a rank's plans. src/cuda/jit/programs.rs generates `reduce_by(arithmetic, pass)`, and puts
// that function before this file.
//
// Each block runs every step on its own stripe of the tiles, with queues of its own, so no block waits for
// another block of its kernel, except in a group in which a job uses the buffer of an earlier job. A block with
// several ordering queues moves to the next whenever one must wait.
//
// A *turn* is one run through a job's steps, each on its next tile. A step may work on several chunks, and a
// *piece* is the part of its message that belongs to one of them.

// How often a stalled thread polls before the block reports the stall and reads the host's commands.
// By estimate, that is every 100 µs.
constexpr u32 POLLS = 256;
// The same with several ordering queues, in sweeps that poll each of them once.
constexpr u32 SWEEPS = 64;
// The index of the complete form in `Job::widths`.
constexpr u32 COMPLETE = 2;

__shared__ u64 short_program[PROGRAM_WORDS];
// A byte for each operand.
__shared__ uint4 statuses;

enum Outcome { DONE, STALLED, GAVE_UP };

// All operands' statuses, ORed together.
INLINE u32 joint_status() {
    u32 status = statuses.x | statuses.y | statuses.z | statuses.w;
    status |= status >> 16;
    return (status | status >> 8) & 0xff;
}

INLINE u8& own_status() { return ((u8*)&statuses)[threadIdx.x]; }

// One step on one tile, as one block runs it.
struct StepOnTile {
    const Launch& launch;
    const u8* program;
    const Job& job;
    const Step& step;
    u32 stripe;
    // The tile's number within the stripe, and within the chunk.
    u32 tile_in_stripe;
    u64 tile;

    INLINE const Chunk& chunk(u32 piece) const {
        u32 index = ((const u32*)(program + job.steps + step.pieces))[piece];
        return *(const Chunk*)(program + job.chunks + index * job.chunk_stride);
    }

    // The elements in this tile of a chunk.
    INLINE u32 count(const Chunk& chunk) const {
        u64 start = tile * chunk.tile_len;
        return start < chunk.len ? min(chunk.len - start, (u64)chunk.tile_len) : 0;
    }

    INLINE bool has_operand() const {
        return is_source() ? threadIdx.x < step.source_count : threadIdx.x - MAX_FAN < step.sink_count;
    }

    INLINE Operand operand() const {
        u32 index = is_source() ? threadIdx.x : threadIdx.x - MAX_FAN + step.source_count;
        return ((const Operand*)(program + job.steps + step.operands))[index];
    }

    // Waits for the queue of this thread's operand, and returns its status.
    INLINE u32 open_queue(Operand operand, u32 elements, u64 length, u32 polls) const {
        u32* header = messages[threadIdx.x].header;
        u64 extent = job.signature[1] ^ (job.flags & LENGTH_IN_SIGNATURE ? length : 0);
        // A captured call cannot be numbered on the host, so stripe 0 counts the replays.
        header[0] = job.sequence + (stripe == 0 ? ((const u32*)launch.replays)[job.replay_index] : 0);
        header[1] = ((u32)tile + (step.chunk << 16 | step.chunk >> 16)) ^ job.position;
        header[2] = job.signature[0];
        header[3] = job.signature[0] >> 32;
        header[4] = extent;
        header[5] = extent >> 32;
        header[LENGTH_WORD] = elements * job.widths[operand.form];
        header[7] = 0;
        u32 queue = (operand.index * 2 + !is_source()) * 2 + job.channel;
        return open_message(launch, (QueueEnd*)launch.ends + queue * launch.queue_stripes + stripe, job.number, polls);
    }

    INLINE u64 factor(Operand operand) const {
        Factor factor = ((const Factor*)(program + job.factors))[operand.index];
        if (!factor.is_address) return factor.value;
        u64 bits = 0;
#pragma unroll 1
        for (u32 i = job.widths[COMPLETE]; i--;) bits = bits << 8 | ((const u8*)factor.value)[i];
        return bits;
    }

    // Finds the address of this thread's operand for one piece, which starts `before` elements into the message.
    // Returns its misalignment.
    INLINE u32 locate(u32 piece, u32 before) const {
        Operand operand = this->operand();
        const Chunk& chunk = this->chunk(piece);
        u32 width = job.widths[operand.form];
        u64 address;
        if (operand.kind == PEER) {
            address = messages[threadIdx.x].payload + before * width;
        } else if (operand.kind == BUFFER || operand.kind == SCALED_BUFFER) {
            address = ((const u64*)(&chunk + 1))[operand.index] + tile * chunk.tile_len * width;
        } else {
            u32 index = operand.kind == SCRATCH ? chunk.scratch + tile_in_stripe % job.scratch_window
                                                : job.first_intermediate + operand.index * step.piece_count + piece;
            address = launch.scratch + stripe * launch.scratch_stride + (u64)index * job.scratch_tile_bytes;
        }
        Location& location = locations[threadIdx.x];
        location.address = address;
        location.is_wide = width > job.widths[COMPLETE];
        location.is_scaled = operand.kind == SCALED_BUFFER;
        if (location.is_scaled) location.factor = factor(operand);
        return address & MISALIGNMENT;
    }

    // Copies or reduces the tile of each chunk. Piece 0 has been located.
    INLINE void run_passes() const {
        u32 before = 0;
#pragma unroll 1
        for (u32 piece = 0; piece < step.piece_count; piece++) {
            if (piece > 0) {
                __syncthreads();
                if (has_operand()) own_status() = locate(piece, before);
                __syncthreads();
            }
            u32 elements = count(chunk(piece));
            u32 divisor = step.form == COMPLETE ? job.divisor : 0;
            Pass pass = {elements, step.source_count, step.sink_count, joint_status() & MISALIGNMENT, divisor};
            if (step.copies) {
                pass.count *= job.widths[step.form];
                copy(pass);
            } else {
                reduce_by(job.arithmetic, pass);
            }
            before += elements;
        }
    }

    // Runs the step if all its messages have come and all its queues have room. No payload is touched before
    // every header has been compared. The whole block must call it.
    INLINE Outcome attempt(u32 polls, bool reports) const {
        u32 elements = 0;
        u64 length = 0;
#pragma unroll 1
        for (u32 piece = 0; piece < step.piece_count; piece++) {
            elements += count(chunk(piece));
            length += chunk(piece).len;
        }
        // An empty chunk has one empty tile, so that its sender and receiver still compare their calls.
        if (elements == 0 && tile > 0) return DONE;

        Message& message = messages[threadIdx.x % (2 * MAX_FAN)];
        bool has_message = false;
        if (threadIdx.x < 2 * MAX_FAN) {
            u32 status = load_relaxed(launch.failed) ? FAILED : 0;
            message.line_count = 0;
            message.is_late = false;
            if (has_operand()) {
                has_message = operand().kind == PEER;
                if (has_message) status |= open_queue(operand(), elements, length, status ? 1 : polls);
                status |= locate(0, 0);
            }
            own_status() = status;
        }
        __syncthreads();

        u32 status = joint_status();
        if (status & FAILED) return GAVE_UP;
        bool is_ready = !(status & WAITING) && (!(status & READS_LINES) || read_lines(step.source_count, polls));
        if (has_message) {
            if (own_status() & WAITING || message.is_late) {
                if (reports) report(launch, REPORT_STALL, job.number, message.header);
            } else if (message.has_reported) {
                withdraw_report(launch);
            }
        }
        if (is_ready) {
            run_passes();
            __syncthreads();
            if (status & WRITES_LINES) write_lines(step.sink_count);
            if (has_message) close_message();
        }
        __syncthreads();
        return is_ready ? DONE : STALLED;
    }
};

// Counts this block among those that have finished the jobs before `job`. The whole block must call it.
INLINE void arrive_at(const Job& job) {
    __syncthreads();
    if (threadIdx.x == 0) {
        RELEASE("gpu", "release-job");
        atomicAdd((u32*)&job.arrivals, 1);
    }
}

// Whether every block has called `arrive_at(job)`. The whole block must call it.
INLINE bool have_all_arrived_at(const Job& job) {
    __shared__ u32 arrivals;
    __syncthreads();
    if (threadIdx.x == 0) ACQUIRE("gpu", "acquire-job", arrivals, (u64)&job.arrivals);
    __syncthreads();
    return arrivals == gridDim.x;
}

// Runs an ordering queue's jobs from the cursor on, until they are done or a step must wait.
INLINE Outcome advance(const Launch& launch, const u8* program, Cursor& cursor, u32 stripe, u32 polls, bool reports) {
#pragma unroll 1
    while (cursor.job) {
        const Job& job = *(const Job*)(program + cursor.job);
        bool is_at_start = cursor.turn == 0 && cursor.step == 0;
        if (job.flags & AWAITS_ALL_BLOCKS && is_at_start && !have_all_arrived_at(job)) return STALLED;
        if (stripe < job.stripes && job.first_turn + cursor.turn < job.end_turn) {
            const Step& step = ((const Step*)(program + job.steps))[cursor.step];
            u32 turn = job.first_turn + cursor.turn;
            if (turn >= step.lag) {
                u32 tile_in_stripe = turn - step.lag;
                StepOnTile work = {launch, program, job, step, stripe, tile_in_stripe, (u64)tile_in_stripe * job.stripes + stripe};
                Outcome outcome = work.attempt(polls, reports);
                if (outcome != DONE) return outcome;
            }
            if (++cursor.step == job.step_count) cursor = {cursor.job, cursor.turn + 1, 0};
        } else {
            if (job.flags & COUNTS_REPLAY && stripe == 0) {
                if (threadIdx.x == 0) ((u32*)launch.replays)[job.replay_index]++;
                __syncthreads();
            }
            const Job& next = *(const Job*)(program + job.next);
            if (job.next && next.flags & AWAITS_ALL_BLOCKS) arrive_at(next);
            cursor = {job.next, 0, 0};
        }
    }
    return DONE;
}

// Whether the host wants stalled blocks to end. The whole block must call it.
INLINE bool is_aborted(const Launch& launch) {
    if (threadIdx.x == 0) commands = load_relaxed((u64) & ((ControlBlock*)launch.control_block)->commands);
    __syncthreads();
    return commands & ABORT;
}

INLINE Outcome run_all(const Launch& launch, const u8* program) {
    u32 count = launch.ordering_queue_count;
    Cursor* saved = (Cursor*)launch.cursors + blockIdx.x * count;
    Cursor cursor;
#pragma unroll 1
    for (u64 sweep = 0;; sweep++) {
        bool reports = count == 1 || sweep % SWEEPS == SWEEPS - 1;
        bool is_stalled = false;
#pragma unroll 1
        for (u32 i = 0; i < count; i++) {
            OrderingQueue queue = ((const OrderingQueue*)(program + launch.ordering_queues))[i];
            if (sweep == 0) {
                cursor = {queue.first_job, 0, 0};
            } else if (count > 1) {
                cursor = saved[i];
                if (!cursor.job) continue;
            }
            u32 stripe = blockIdx.x - queue.first_block + (blockIdx.x < queue.first_block ? gridDim.x : 0);
            Outcome outcome = advance(launch, program, cursor, stripe, count == 1 ? POLLS : 1, reports);
            if (outcome == GAVE_UP) return GAVE_UP;
            is_stalled |= outcome == STALLED;
            if (count > 1 && threadIdx.x == 0) saved[i] = cursor;
        }
        if (!is_stalled) return DONE;
        if (reports && is_aborted(launch)) return GAVE_UP;
        __syncthreads();
    }
}

// A block that gives up returns, since a trap would make the CUDA context unusable. It marks the rank as failed, so
// that no later step sends what it left unwritten.
KERNEL run(ARGUMENT Launch launch) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < launch.program_words; i += blockDim.x) short_program[i] = launch.program[i];
    if (threadIdx.x == 0) commands = 0;
    __syncthreads();
    Outcome outcome = run_all(launch, launch.long_program ? (const u8*)launch.long_program : (const u8*)short_program);
    if (threadIdx.x == 0) {
        ControlBlock* control_block = (ControlBlock*)launch.control_block;
        if (outcome == GAVE_UP) {
            store_relaxed(launch.failed, 1);
            store_relaxed((u64)&control_block->failed, 1);
        }
        if (launch.number) store_relaxed((u64)&control_block->finished[blockIdx.x], launch.number);
    }
}
