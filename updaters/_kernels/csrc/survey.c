/* One walk over Python lists of tensors, for survey.py. It is called with the interpreter's lock held.

   It is given the functions of Python and of torch that it needs, so it is built against neither of them. */

#include <stdint.h>

#include "export.h"

/* DLPack 1's DLTensor. Its device and its dtype are compared, and never taken apart. */
typedef struct {
    char *data;
    int32_t device_type, device_index, ndim;
    uint32_t dtype;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} Description;

typedef struct {
    void *(*item_of)(void *list, intptr_t index);
    void *(*type_of)(void *object);
    void (*release)(void *object);
    int (*describe)(void *tensor, Description *description);
} Functions;

/* For any one `word` this is a bijection, so two runs of words that differ in one place never end alike. */
static uint64_t fold(uint64_t fingerprint, uint64_t word) {
    fingerprint = (fingerprint ^ word) * 0x9E3779B97F4A7C15u;
    return fingerprint ^ fingerprint >> 32;
}

/* `out` has room for each column's addresses, and then for each row's fingerprint, which starts as 0.
   The addresses in the `moving` column do not count for that. On a failure, a Python exception is set. */
EXPORT void updaters_survey(const Functions *python, void *lists, int columns, int rows, int moving, uint64_t *out) {
    uint64_t *fingerprints = out + (int64_t)columns * rows;
    for (int column = 0; column < columns; column++) {
        void *list = python->item_of(lists, column);
        if (!list) return;
        for (int row = 0; row < rows; row++) {
            Description found;
            void *tensor = python->item_of(list, row);
            if (!tensor || python->describe(tensor, &found)) return;
            void *type = python->type_of(tensor);
            python->release(type);
            uint64_t address = *out++ = (uintptr_t)found.data + found.byte_offset;
            uint64_t print = fold(fold(fingerprints[row], column == moving ? 0 : address), (uintptr_t)type);
            print = fold(print, (uint64_t)found.device_type << 32 | (uint32_t)found.device_index);
            print = fold(print, (uint64_t)found.ndim << 32 | found.dtype);
            for (int dim = 0; dim < found.ndim; dim++) print = fold(fold(print, found.shape[dim]), found.strides[dim]);
            fingerprints[row] = print;
        }
    }
}
