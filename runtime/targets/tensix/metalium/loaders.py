"""Three fixed Metalium kernels, which fetch our code into L1 and call it on the five processors.

They use Metalium's internals, which is why only the tested releases of ttnn are accepted.
"""

from __future__ import annotations

from typing import NamedTuple


class Orders(NamedTuple):
    """The leader's arguments, which are the same on all cores. The words of `mailbox.ARGUMENTS` follow them."""

    image: int  # its address in the first bank of DRAM: the control words, and then the code
    control: int
    control_bytes: int
    code: int
    code_bytes: int
    brisc: int  # where each processor enters, or zero
    unpack: int
    math: int
    pack: int
    ncrisc: int
    ncrisc_left: int  # the word that says that it has gone back to Metalium
    stamp: int  # the word that tells this launch's control words from older ones
    serial: int
    rows: int
    columns: int
    arguments: int
    argument_words: int


SEMAPHORES = 3
_NAMES = f"""
enum : uint32_t {{ {", ".join(name.upper() + "_" for name in Orders._fields)}, ORDERS_ }};
enum : uint32_t {{ ARRIVED_, RELEASED_, ENTRY_ }};  // the semaphores
using Word = volatile uint32_t*;
"""

LEADER = f"""
#include "api/dataflow/dataflow_api.h"
{_NAMES}
static uint32_t order(uint32_t number) {{ return get_common_arg_val<uint32_t>(number); }}

static uint64_t semaphore_on(uint32_t row, uint32_t column, uint32_t number) {{
    auto x = worker_logical_col_to_virtual_col[column], y = worker_logical_row_to_virtual_row[row];
    return get_noc_addr(x, y, get_semaphore(number));
}}

// No core may start before all have their control words, since it may signal at once.
static void meet(uint32_t row, uint32_t column) {{
    const uint32_t rows = order(ROWS_), columns = order(COLUMNS_);
    noc_semaphore_inc(semaphore_on(0, 0, ARRIVED_), 1);
    if (row == 0 && column == 0) {{
        noc_semaphore_wait((Word)get_semaphore(ARRIVED_), rows * columns);
        for (uint32_t n = 0; n < rows * columns; n++)
            noc_semaphore_inc(semaphore_on(n / columns, n % columns, RELEASED_), 1);
    }}
    noc_async_atomic_barrier();
    noc_semaphore_wait((Word)get_semaphore(RELEASED_), 1);
}}

void kernel_main() {{
    const uint64_t image = get_noc_addr_from_bank_id<true>(0, order(IMAGE_));
    noc_async_read(image, order(CONTROL_), order(CONTROL_BYTES_));
    noc_async_read(image + order(CONTROL_BYTES_), order(CODE_), order(CODE_BYTES_));
    noc_async_read_barrier();
    const uint32_t row = get_absolute_logical_y(), column = get_absolute_logical_x();
    Word arguments = (Word)order(ARGUMENTS_);
    arguments[0] = row;
    arguments[2] = column;
    for (uint32_t n = 0; n < order(ARGUMENT_WORDS_); n++) arguments[4 + n] = order(ORDERS_ + n);
    *(Word)order(STAMP_) = order(SERIAL_);
    ((Word)TENSIX_CFG_BASE)[RISCV_IC_INVALIDATE_InvalidateAll_ADDR32] = 31;
    meet(row, column);
    *(Word)get_semaphore(ENTRY_) = order(NCRISC_) | 1;
    *(Word)TENSIX_MAILBOX1_BASE = order(UNPACK_);
    *(Word)TENSIX_MAILBOX2_BASE = order(MATH_);
    *(Word)TENSIX_MAILBOX3_BASE = order(PACK_);
    if (order(BRISC_)) ((void (*)())order(BRISC_))();
    while (order(NCRISC_) && !*(Word)order(NCRISC_LEFT_)) invalidate_l1_cache();
    // Metalium sets some request registers only once, and counts the requests that it has made.
    noc_init(MEM_NOC_ATOMIC_RET_VAL_ADDR);
    noc_local_state_init(NOC_INDEX);
}}
"""

FOLLOWER = f"""
#include "api/dataflow/dataflow_api.h"
{_NAMES}
static inline uint32_t follow() {{
    Word entry = (Word)get_semaphore(ENTRY_);
    while (!*entry) invalidate_l1_cache();
    return *entry == 1 ? 0 : ((uint32_t (*)())(*entry - 1))();
}}

#ifdef ARCH_WORMHOLE
// This runs from instruction RAM, to which the silicon cannot jump back from L1. So it takes the place of Metalium's
// entry point and ends in a tail call, and our code returns straight to the firmware.
extern "C" uint32_t kernel_launch(uint32_t) {{
    wait_for_go_message();
    return follow();
}}
#define kernel_launch unused_kernel_launch
void kernel_main() {{}}
#else
void kernel_main() {{ follow(); }}
#endif
"""

COMPUTE = """
void kernel_main() {
    if (const uint32_t entry = *(volatile uint32_t*)TENSIX_MAILBOX0_BASE) ((void (*)())entry)();
}
"""
