// Sending and receiving through queues.
//
// Message number `n` of a queue uses slot `n % SLOTS`, and its flag is `n + FIRST_FLAG`. Its header always
// goes to that slot's mailbox as flagged words, so ranks that chose different protocols still compare calls.
//
// - A short payload travels as flagged words too, and needs no fence. At both ends it is staged in the block's
//   `__shared__` memory.
// - A long payload is written into the slot. The sender makes a release fence before it writes the header, and
//   the receiver an acquire load after it has seen the header.
//
// The receiver then returns a credit, which lets the sender reuse the slot.
//
// A *line* is two flagged words, which one instruction loads or stores (see memory.cu).
//
// An *operand* is a source or a sink. Thread `i` of the block handles source `i`, and thread `MAX_FAN + i` sink `i`.

// Bits of an operand's status. The low four bits are those of its address.
constexpr u32 MISALIGNMENT = 15;
constexpr u32 WAITING = 16;
constexpr u32 FAILED = 32;
constexpr u32 READS_LINES = 64;
constexpr u32 WRITES_LINES = 128;

// The words of a header that hold the payload's length, and that a report copies.
constexpr int LENGTH_WORD = 6;
constexpr int REPORTED_WORDS = 6;

// The message that one operand of the current step sends or receives.
struct Message {
    // Valid only if the operand is a queue.
    QueueEnd* end;
    u64 mailbox;
    u64 credit;
    // Where the block reads or writes the payload: the slot, or `__shared__` memory.
    u64 payload;
    // The flagged words to read or write.
    u64 lines;
    u32 line_count;
    // The number of messages before it in its queue.
    u32 number;
    u32 header[HEADER_WORDS];
    bool is_short;
    bool has_reported;
    // Whether a release fence must precede its credit, because that credit may free a long message's slot.
    bool follows_long;
    // Whether a line of a short payload did not come in time.
    bool is_late;
};

__shared__ Message messages[2 * MAX_FAN];
// The host's commands, as the block last read them.
__shared__ u32 commands;
// The short payload of each source, and in the last row the short payload that all sinks get.
__shared__ uint4 staging[MAX_FAN + 1][SHORT_BYTES / 16];

INLINE bool is_source() { return threadIdx.x < MAX_FAN; }
INLINE u32 flag_of(const Message& message) { return message.number + FIRST_FLAG; }

// A flag repeats after 2^32 messages, and a line that no message overwrote since then would look like a new one.
// So once in 2^20 messages the sender writes every line of each slot. The first time precedes flag 0, which
// the zeros of a new queue would match.
INLINE bool refreshes_all_lines(u32 flag) { return (flag + 32) % (1 << 20) < SLOTS; }

INLINE u64 report_address(const Launch& launch, const QueueEnd* end) {
    return launch.reports + (u64)(end - (const QueueEnd*)launch.ends) * (8 * REPORT_WORDS);
}

// Tells the watchdog why this thread's operand cannot go on. Successive reports have different flags, so the
// host can tell a whole report from a torn one.
INLINE void report(const Launch& launch, u32 kind, u64 call_number, const u32* theirs) {
    const Message& message = messages[threadIdx.x];
    u64 address = report_address(launch, message.end);
    u32 flag = message.number << 2 | kind;
    message.end->has_reported = 1;
    store_line(address, commands, message.number, flag);
    store_line(address + 16, call_number, call_number >> 32, flag);
#pragma unroll
    for (int i = 0; i < REPORTED_WORDS; i += 2) {
        store_line(address + 32 + 8 * i, message.header[i], message.header[i + 1], flag);
        store_line(address + 32 + 8 * (REPORTED_WORDS + i), theirs[i], theirs[i + 1], flag);
    }
}

// Polls until the header has come, at most `polls` times, and compares it with the expected one.
INLINE u32 await_header(const Launch& launch, u64 call_number, u32 polls) {
    const Message& message = messages[threadIdx.x];
    u64 mailbox = message.mailbox;
    u32 flag = flag_of(message);
    u32 theirs[HEADER_WORDS];
    bool has_come;
#pragma unroll 1
    do {
        has_come = true;
#pragma unroll
        for (int i = 0; i < HEADER_WORDS; i += 2) has_come &= load_line(mailbox + 8 * i, theirs[i], theirs[i + 1], flag);
    } while (!has_come && --polls);
    if (!has_come) return WAITING;

    u32 difference = 0;
#pragma unroll
    for (int i = 0; i <= LENGTH_WORD; i++) difference |= theirs[i] ^ message.header[i];
    if (difference) {
        report(launch, REPORT_MISMATCH, call_number, theirs);
        return FAILED;
    }
    if (message.is_short) return READS_LINES;
    // This reads the first flag again. Using the value keeps the assembler from dropping the load.
    u32 acquired;
    ACQUIRE("sys", "acquire-payload", acquired, mailbox + 4);
    return acquired == flag ? 0 : WAITING;
}

// Polls until the queue has a free slot, at most `polls` times.
INLINE u32 await_room(u32 known_credit, u32 polls) {
    const Message& message = messages[threadIdx.x];
    u32 number = message.number;
    if (number - known_credit >= SLOTS) {
        u64 credit = message.credit;
#pragma unroll 1
        do ACQUIRE("sys", "acquire-credit", known_credit, credit);
        while (number - known_credit >= SLOTS && --polls);
        if (number - known_credit >= SLOTS) return WAITING;
        message.end->known_credit = known_credit;
    }
    return message.line_count ? WRITES_LINES : 0;
}

// Finds the slot of this thread's next message, whose header is set, and waits for it. Returns its status.
INLINE u32 open_message(const Launch& launch, QueueEnd* address, u64 call_number, u32 polls) {
    QueueEnd end = *address;
    Message& message = messages[threadIdx.x];
    u32 slot = end.message_count % SLOTS;
    u32 bytes = message.header[LENGTH_WORD];
    message.end = address;
    message.number = end.message_count;
    message.has_reported = end.has_reported;
    message.mailbox = end.head + MAILBOXES_OFFSET + slot * MAILBOX_BYTES;
    message.credit = end.credit;
    message.lines = end.head + SHORT_OFFSET + slot * 2 * SHORT_BYTES;
    message.is_short = end.takes_short && bytes <= SHORT_BYTES;
    if (message.is_short) {
        message.payload = (u64)staging[min(threadIdx.x, MAX_FAN)];
        message.line_count = (bytes + 7) / 8;
    } else {
        message.payload = end.slots + slot * launch.slot_bytes;
    }
    // The credit that frees a long message's slot may be that of any of the next few messages.
    message.follows_long = !message.is_short || end.message_count - end.last_long < SLOTS;
    if (is_source()) return await_header(launch, call_number, polls);
    if (end.takes_short && refreshes_all_lines(flag_of(message))) message.line_count = SHORT_BYTES / 8;
    return await_room(end.known_credit, polls);
}

// Reads the short payloads into `__shared__` memory, and returns whether all have come. Warps take 32 lines of each
// source in turn, so that the loads from different sources overlap. The whole block must call it.
INLINE bool read_lines(u32 source_count, u32 polls) {
    __shared__ bool is_incomplete;
    u32 longest = 0;
#pragma unroll 1
    for (u32 i = 0; i < source_count; i++) longest = max(longest, messages[i].line_count);
    if (threadIdx.x == 0) is_incomplete = false;
    __syncthreads();
#pragma unroll 1
    for (u32 batch = threadIdx.x / 32; batch < (longest + 31) / 32 * source_count; batch += blockDim.x / 32) {
        u32 source = batch % source_count;
        u32 line = batch / source_count * 32 + threadIdx.x % 32;
        Message& message = messages[source];
        if (line >= message.line_count) continue;
        u64 address = message.lines + 16 * line;
        u32 flag = flag_of(message);
        uint2 data;
        u32 left = polls;
#pragma unroll 1
        while (!load_line(address, data.x, data.y, flag) && --left) {}
        ((uint2*)staging[source])[line] = data;
        if (!left) message.is_late = is_incomplete = true;
    }
    __syncthreads();
    return !is_incomplete;
}

// Sends the staged result to each sink that takes flagged words. The whole block must call it.
INLINE void write_lines(u32 sink_count) {
#pragma unroll 1
    for (u32 sink = 0; sink < sink_count; sink++) {
        const Message& message = messages[MAX_FAN + sink];
#pragma unroll 1
        for (u32 line = threadIdx.x; line < message.line_count; line += blockDim.x) {
            uint2 data = ((const uint2*)staging[MAX_FAN])[line];
            store_line(message.lines + 16 * line, data.x, data.y, flag_of(message));
        }
    }
}

// Publishes this thread's message, or returns the credit for it. The caller has run `__syncthreads` after the block's
// pass.
INLINE void close_message() {
    const Message& message = messages[threadIdx.x];
    if (is_source()) {
        if (message.follows_long) RELEASE("sys", "release-credit");
        store_relaxed(message.credit, message.number + 1);
        if (!message.is_short) message.end->last_long = message.number;
    } else {
        if (!message.is_short) RELEASE("sys", "release-payload");
#pragma unroll
        for (int i = 0; i < HEADER_WORDS; i += 2) {
            store_line(message.mailbox + 8 * i, message.header[i], message.header[i + 1], flag_of(message));
        }
    }
    message.end->message_count = message.number + 1;
}

// Withdraws the report of a stall that has ended.
INLINE void withdraw_report(const Launch& launch) {
    const Message& message = messages[threadIdx.x];
    store_line(report_address(launch, message.end), 0, 0, 0);
    message.end->has_reported = 0;
}
