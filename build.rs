//! Embeds and hashes `kernels/`, and writes the constants and records that Rust and CUDA C share.
//!
//! Each is declared once, here. `src/cuda/layout.rs` includes the Rust version, and every kernel's source
//! begins with the C version.

use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::{env, fs};

/// Declares constants as `NAME = value;`, each after its documentation.
macro_rules! constants {
    ($($(#[doc = $doc:literal])* $name:ident = $value:expr;)*) => {
        $($(#[doc = $doc])* const $name: usize = $value;)*
        const CONSTANTS: &[(&str, usize)] = &[$((stringify!($name), $name)),*];
    };
}

/// Declares records whose fields are unsigned integers, or arrays of them.
macro_rules! records {
    ($($(#[doc = $doc:literal])* $name:ident {
        $($(#[doc = $field_doc:literal])* $field:ident: $type:ident $([$len:expr])?,)*
    })*) => {
        const RECORDS: &[Record] = &[$(Record {
            name: stringify!($name),
            fields: &[$(Field {
                name: stringify!($field),
                integer: stringify!($type),
                integer_bytes: size_of::<$type>(),
                len: &[$($len)?],
            }),*],
        }),*];
    };
}

constants! {
    /// The most blocks of a launch that uses queues. Each block runs the plan on one stripe of the data.
    MAX_STRIPES = 32;
    /// The most threads in a block.
    MAX_THREADS = 512;
    /// The most sources, and the most sinks, of a step. A power of two, so that reducing in groups of this
    /// many keeps the order of the reduction.
    MAX_FAN = 8;
    /// The slots in a queue.
    SLOTS = 4;
    /// The longest message that travels as flagged words.
    SHORT_BYTES = 4096;
    /// The 32-bit words of a message's header: sequence, position, signature (four), length, and one unused.
    HEADER_WORDS = 8;

    /// The head of a queue begins with the credit of the opposite queue: how many messages have been
    /// consumed there. One mailbox for each slot follows at this offset.
    MAILBOXES_OFFSET = 128;
    /// A mailbox holds a header, with a flag beside each word.
    MAILBOX_BYTES = 8 * HEADER_WORDS;
    /// The flagged words of short messages follow the mailboxes, one set for each slot.
    SHORT_OFFSET = 512;
    HEAD_BYTES = SHORT_OFFSET + SLOTS * 2 * SHORT_BYTES;
    /// The flag of a queue's first message. Flags count up from here. They wrap early, so that tests meet it.
    FIRST_FLAG = u32::MAX as usize - 63;

    /// The 8-byte words of a program that fit a kernel's argument, which may have 4 KiB.
    PROGRAM_WORDS = 496;
    /// The copies that one launch of `copy_many` takes.
    COPIES = 128;

    /// `Operand::kind`: one of the chunk's addresses.
    BUFFER = 0;
    /// `Operand::kind`: the same, and the values are multiplied by a factor.
    SCALED_BUFFER = 1;
    /// `Operand::kind`: the chunk's tile of scratch memory.
    SCRATCH = 2;
    /// `Operand::kind`: scratch memory that connects the parts of a step which exceeded `MAX_FAN`.
    INTERMEDIATE = 3;
    /// `Operand::kind`: the queue from or to a peer.
    PEER = 4;

    /// `Job::flags`: a chunk's length is part of the signature of its messages.
    LENGTH_IN_SIGNATURE = 1;
    /// `Job::flags`: the job ends a captured call, which the kernel counts.
    COUNTS_REPLAY = 2;
    /// `Job::flags`: no block may begin the job until all have finished the job before it.
    AWAITS_ALL_BLOCKS = 4;

    /// The bit of `ControlBlock::commands` that makes stalled blocks give up.
    ABORT = 1;

    /// The flagged words of a report: the last `ControlBlock::commands` read, the message's number, the call's
    /// number (two), our header (six) and theirs (six). Their flag is the kind, below the message number's low bits.
    REPORT_WORDS = 16;
    /// A report's kind: the queue has no message, or no room.
    REPORT_STALL = 1;
    /// A report's kind: the message belongs to another call.
    REPORT_MISMATCH = 2;
}

records! {
    /// The argument of the kernel `run`. Offsets in all other records count bytes from the start of the program.
    Launch {
        /// The program's address in device memory, if it does not fit `program`.
        long_program: u64,
        /// The rank's `QueueEnd`s, and a report for each, by peer, direction, channel and stripe.
        ends: u64,
        reports: u64,
        /// A `Cursor` for each block and ordering queue.
        cursors: u64,
        /// For each ordering queue, a `u32` count of the captured calls that have run.
        replays: u64,
        /// A `u32` in device memory that is set once a block has given up.
        failed: u64,
        control_block: u64,
        /// Scratch memory, and the bytes of it that each stripe has.
        scratch: u64,
        scratch_stride: u64,
        slot_bytes: u32,
        /// The stripes of each route. Each stripe has a queue.
        queue_stripes: u32,
        /// The offset of the `OrderingQueue` records, and their number.
        ordering_queues: u32,
        ordering_queue_count: u32,
        /// What each block writes to `ControlBlock::finished` when it ends; 0 for nothing.
        number: u32,
        program_words: u32,
        program: u64[PROGRAM_WORDS],
    }

    /// Jobs that run one after another. The ordering queues of a launch progress together.
    OrderingQueue {
        first_job: u32,
        /// The block that runs stripe 0. Short jobs of different ordering queues get different blocks.
        first_block: u32,
    }

    /// A plan bound to buffers.
    Job {
        /// The call's number, for reports.
        number: u64,
        signature: u64[2],
        /// The sequence and the position that a header of the first tile of chunk 0 has.
        sequence: u32,
        position: u32,
        /// The offset of the next job of the ordering queue; 0 after the last.
        next: u32,
        /// The offset of the `Step`s, and their number.
        steps: u32,
        step_count: u32,
        /// The offset of the `Chunk`s, and the bytes from one to the next.
        chunks: u32,
        chunk_stride: u32,
        /// The offset of the `Factor`s, one for each address of a chunk.
        factors: u32,
        /// The turns to run. In turn `t`, stripe `s` runs a step on tile `(t - lag) * stripes + s`.
        first_turn: u32,
        end_turn: u32,
        stripes: u32,
        /// What complete results are divided by; 0 for nothing.
        divisor: u32,
        scratch_tile_bytes: u32,
        /// The tiles of one chunk that can be in scratch memory at once.
        scratch_window: u32,
        /// The first tile of scratch memory for `INTERMEDIATE` operands.
        first_intermediate: u32,
        /// The index of its count of replays.
        replay_index: u32,
        /// The bytes of a value in each form: term, partial sum, complete.
        widths: u16[3],
        /// Which of the kernel's arithmetics reduces it.
        arithmetic: u16,
        channel: u16,
        flags: u16,
        /// With `AWAITS_ALL_BLOCKS`, the blocks that have come to it. The kernel counts them here.
        arrivals: u32,
    }

    /// One step. Its offsets count from the first step of its plan, so that jobs can share the plan.
    Step {
        /// The offset of the sources, which the sinks follow.
        operands: u32,
        /// The offset of a `u32` index into the job's chunks for each piece of the step's messages.
        pieces: u32,
        piece_count: u32,
        /// The plan's number for its first chunk, which headers carry.
        chunk: u32,
        lag: u32,
        source_count: u8,
        sink_count: u8,
        /// The form of the result.
        form: u8,
        /// Whether it passes the bytes of its one source on unchanged.
        copies: u8,
    }

    Operand {
        kind: u8,
        form: u8,
        /// Which address, intermediate tile or peer.
        index: u16,
    }

    /// One chunk of a job. Its addresses follow it, each a `u64`.
    Chunk {
        len: u64,
        tile_len: u32,
        /// Its first tile of scratch memory.
        scratch: u32,
    }

    Factor {
        /// An element's bits, or its address.
        value: u64,
        is_address: u64,
    }

    /// A rank's end of one queue. It stays on the device, so that graphs can be replayed.
    QueueEnd {
        /// The queue's head and slots, which lie with the receiver.
        head: u64,
        slots: u64,
        /// The queue's credit, which lies with the sender.
        credit: u64,
        /// The messages that this end has sent or consumed.
        message_count: u32,
        /// At the sender, the credit when it was last read.
        known_credit: u32,
        /// Whether short messages travel as flagged words.
        takes_short: u32,
        /// Whether its report of a stall still stands.
        has_reported: u32,
        /// At the receiver, the number of the last long message.
        last_long: u32,
        unused: u32,
    }

    /// Where a block is in an ordering queue, while it serves others.
    Cursor {
        /// The job's offset; 0 once all are done.
        job: u32,
        turn: u32,
        step: u32,
    }

    /// Pinned memory through which a rank's kernels and its host threads signal to each other.
    ControlBlock {
        /// Written by the host, and read by stalled blocks. The bits above `ABORT` count
        /// the host's requests to poll again, and reports repeat them.
        commands: u32,
        /// Set by a block that gives up.
        failed: u32,
        /// The number of the last launch that each block has finished.
        finished: u32[MAX_STRIPES],
    }

    /// The argument of the kernel `upload`.
    Upload {
        target: u64,
        word_count: u64,
        words: u64[PROGRAM_WORDS],
    }

    /// The argument of the kernel `copy_many`.
    Copies {
        from: u64[COPIES],
        to: u64[COPIES],
        bytes: u64[COPIES],
    }
}

struct Record {
    name: &'static str,
    fields: &'static [Field],
}

struct Field {
    name: &'static str,
    integer: &'static str,
    integer_bytes: usize,
    /// An array's length, or nothing.
    len: &'static [usize],
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=kernels");
    let mut rust = String::new();
    let mut c = String::new();
    write_layout(&mut rust, &mut c)?;

    let mut sources = vec![("layout".to_owned(), c)];
    for entry in fs::read_dir("kernels")? {
        let path = entry?.path();
        if let (Some(name), Some(extension)) = (path.file_stem(), path.extension())
            && extension == "cu"
        {
            sources.push((name.to_string_lossy().into(), fs::read_to_string(&path)?));
        }
    }
    sources.sort();
    let mut hasher = DefaultHasher::new();
    sources.hash(&mut hasher);
    writeln!(rust, "pub const SOURCE_HASH: u64 = {};", hasher.finish())?;
    for (name, text) in sources {
        let text = format!("#line 1 \"{name}.cu\"\n{text}");
        let name = name.to_uppercase();
        writeln!(rust, "pub const {name}_SOURCE: &str = {text:?};")?;
    }

    let directory = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    Ok(fs::write(directory.join("layout.rs"), rust)?)
}

/// Both versions assert that a record is as large as its fields together, so neither language pads it.
fn write_layout(rust: &mut String, c: &mut String) -> std::fmt::Result {
    for (integer, c_type) in [(8, "char"), (16, "short"), (32, "int"), (64, "long long")] {
        writeln!(c, "typedef unsigned {c_type} u{integer};")?;
    }
    for (name, value) in CONSTANTS {
        writeln!(rust, "pub const {name}: usize = {value};")?;
        writeln!(c, "constexpr u32 {name} = {value}u;")?;
    }
    for Record { name, fields } in RECORDS {
        writeln!(
            rust,
            "#[derive(Clone, Copy, Debug)]\n#[repr(C)]\npub struct {name} {{"
        )?;
        writeln!(c, "struct {name} {{")?;
        let mut bytes = 0;
        for field in *fields {
            let Field { name, integer, .. } = field;
            if let [len] = field.len {
                writeln!(rust, "    pub {name}: [{integer}; {len}],")?;
                writeln!(c, "    {integer} {name}[{len}];")?;
            } else {
                writeln!(rust, "    pub {name}: {integer},")?;
                writeln!(c, "    {integer} {name};")?;
            }
            bytes += field.integer_bytes * field.len.first().unwrap_or(&1);
        }
        writeln!(
            rust,
            "}}\nconst _: () = assert!(size_of::<{name}>() == {bytes});"
        )?;
        for marker in ["Zeroable", "Pod"] {
            writeln!(
                rust,
                "// SAFETY: it holds only integers, and the assertion rules out padding."
            )?;
            writeln!(rust, "unsafe impl bytemuck::{marker} for {name} {{}}")?;
        }
        writeln!(c, "}};\nstatic_assert(sizeof({name}) == {bytes});")?;
    }
    Ok(())
}
