// Reductions along rows, one after another, and then an expression over the row and their totals.
//
// A team of MEMBERS threads shares a row. A pack is VEC_SIZE neighbours in memory: of one row, or one element each of
// rows that lie SIDE_BY_SIDE, which the team then shares. In a round, each member loads PACKS packs. If one round is
// the whole row, the kernel HOLDS_ROWS in registers and reads memory once. See nodes/reductions/rows.py.
//
// With TWINS of 2, the team takes a second row for each, from the same loads. Its STEADY_OPERANDS, which are constant
// along a row, are then loaded once, and the TWIN_OPERANDS among them once for each twin.
#include "common/early_start.cuh"
#include "common/nest.cuh"
#include "common/operands.cuh"
#include "reductions/totals.cuh"

constexpr int OPERANDS = Expression::Operands::COUNT;
constexpr int TEAMS = THREADS / MEMBERS;
// A pack holds PACK_LENGTH elements of each of PACK_ROWS rows.
constexpr int PACK_ROWS = SIDE_BY_SIDE ? VEC_SIZE : 1, PACK_LENGTH = VEC_SIZE / PACK_ROWS;
constexpr int PACK_STEP = MEMBERS * PACK_LENGTH;
constexpr unsigned ALL_OPERANDS = ~0u;
static_assert(TWINS == 1 || (SIDE_BY_SIDE && STAGES == 1 && !WRITES_ROWS));

using Packs = Vectors<Expression::Operands, VEC_SIZE>;

struct Tensor {
  void* data;
  int64 outer[OUTER_AXES], inner[INNER_AXES], twin;  // strides from row to row, along a row, and to its twin

  int64 pack_stride() const { return SIDE_BY_SIDE ? outer[0] : inner[0]; }
};

struct Arguments {
  Tensor operands[OPERANDS], y;
  Sizes<OUTER_AXES> outer_sizes;
  Sizes<INNER_AXES> inner_sizes;
  int64 rows, length, round_step, part_stride;
  unsigned part_blocks;
  float share, numbers[STAGES + 1][NUMBERS];
};

// One thread's share of the work. Beyond the last row, or a row's end, it loads the last pack again and drops it.
// So no load waits behind a branch, and every thread reaches each exchange.
class Member {
 public:
  Member(const Arguments& args, unsigned part, unsigned block)
      : args_(args),
        part_(part),
        member_(SIDE_BY_SIDE ? threadIdx.x / TEAMS : threadIdx.x % MEMBERS),
        row_((Index(block) * TEAMS + (SIDE_BY_SIDE ? threadIdx.x % TEAMS : threadIdx.x / MEMBERS)) * PACK_ROWS),
        end_(args.length),
        outer_(min(row_, Index(args.rows) - PACK_ROWS), args.outer_sizes) {
#pragma unroll
    for (int twin = 0; twin < TWINS; ++twin) load(steady_[twin], 0, twin ? TWIN_OPERANDS : STEADY_OPERANDS, twin);
  }

  template <int STAGE = 0> void reduce() {
    using Found = Total<REDUCERS[STAGE]>;
    Found totals[TWINS * PACK_ROWS];
    for (Found& total : totals) total = Found::nothing();
    for_each_round([&](Index first) {
      if (STAGE == 0 || !HOLDS_ROWS) load_round(first, EARLY_OPERANDS);
      // Sums of a round, and of a pack, are taken apart, as short chains of additions lose less.
      Found of_round[TWINS * PACK_ROWS];
      for (Found& total : of_round) total = Found::nothing();
#pragma unroll
      for (int turn = 0; turn < PACKS * TWINS; ++turn) {
        const int pack = turn / TWINS, twin = turn % TWINS;
        const Index position = first + pack * PACK_STEP;
        Found of_pack[PACK_ROWS];
#pragma unroll
        for (int element = 0; element < VEC_SIZE; ++element) {
          const Found one = {evaluate<Stage<STAGE>>(packs_[pack], element, STAGE, twin),
                             int(position) + element / PACK_ROWS};
          if (element < PACK_ROWS)
            of_pack[element] = one;
          else
            of_pack[0].take(one);
        }
#pragma unroll
        for (int row = 0; row < PACK_ROWS; ++row)
          of_round[twin * PACK_ROWS + row].take(position < end_ ? of_pack[row] : Found::nothing());
      }
#pragma unroll
      for (int row = 0; row < TWINS * PACK_ROWS; ++row) totals[row].take(of_round[row]);
    });
    join_team<SIDE_BY_SIDE ? TEAMS : 1, STAGE>(totals);
#pragma unroll
    for (int row = 0; row < TWINS * PACK_ROWS; ++row) totals_[row][STAGE] = totals[row].finished(args_.share);
    if constexpr (STAGE + 1 < STAGES) reduce<STAGE + 1>();
  }

  void write_rows() {
    for_each_round([&](Index first) {
      if (!HOLDS_ROWS) load_round(first, EARLY_OPERANDS);
#pragma unroll
      for (int pack = 0; pack < PACKS; ++pack) {
        const Index position = first + pack * PACK_STEP;
        load(packs_[pack], position, ~EARLY_OPERANDS);
        write<VEC_SIZE>(packs_[pack], offset_in(args_.y, position), position < end_);
      }
    });
  }

  void write_totals() {
    if (member_ != 0) return;
    load(packs_[0], 0, ALL_OPERANDS);
    const int64 offset = outer_.offset(args_.y.outer) + part_ * args_.part_stride;
#pragma unroll
    for (int twin = 0; twin < TWINS; ++twin) write<PACK_ROWS>(packs_[0], offset + twin * args_.y.twin, true, twin);
  }

 private:
  // Visit the position of this member's first pack in each round.
  template <class Visit> void for_each_round(Visit visit) const {
    const Index first = Index(part_) * PACKS * PACK_STEP + member_ * PACK_LENGTH;
    if constexpr (HOLDS_ROWS) {
      visit(first);
    } else {
#pragma unroll 1
      for (Index position = first; position < end_; position += Index(args_.round_step)) visit(position);
    }
  }

  int64 offset_in(const Tensor& tensor, Index position) const {
    const Place<INNER_AXES> inner(min(position, end_ - PACK_LENGTH), args_.inner_sizes);
    return outer_.offset(tensor.outer) + inner.offset(tensor.inner);
  }

  // `wanted` has a bit for each operand.
  void load(Packs& packs, Index position, unsigned wanted, int twin = 0) const {
    packs.for_each([&](auto& vector, int index) {
      const Tensor& operand = args_.operands[index];
      if (wanted >> index & 1)
        vector.load(operand.data, offset_in(operand, position) + twin * operand.twin, operand.pack_stride(), 0);
    });
  }

  void load_round(Index first, unsigned wanted) {
#pragma unroll
    for (int pack = 0; pack < PACKS; ++pack) load(packs_[pack], first + pack * PACK_STEP, wanted & ~STEADY_OPERANDS);
  }

  template <class Formula> float evaluate(const Packs& packs, int element, int stage, int twin) const {
    float values[OPERANDS + STAGES], common[OPERANDS], own[OPERANDS];
    packs.read(element, values);
    steady_[0].read(element, common);
    steady_[twin].read(element, own);
#pragma unroll
    for (int index = 0; index < OPERANDS; ++index)
      if (STEADY_OPERANDS >> index & 1) values[index] = TWIN_OPERANDS >> index & 1 ? own[index] : common[index];
#pragma unroll
    for (int earlier = 0; earlier < STAGES; ++earlier)
      values[OPERANDS + earlier] = totals_[twin * PACK_ROWS + element % PACK_ROWS][earlier];
    return Formula::evaluate(values, args_.numbers[stage]);
  }

  template <int COUNT> void write(const Packs& packs, int64 offset, bool wanted, int twin = 0) const {
    constexpr int WIDTH = COUNT < STORE_SIZE ? COUNT : STORE_SIZE;
    Result* y = static_cast<Result*>(args_.y.data) + offset;
#pragma unroll
    for (int first = 0; first < COUNT; first += WIDTH) {
      float results[WIDTH];
#pragma unroll
      for (int element = 0; element < WIDTH; ++element)
        results[element] = evaluate<Expression>(packs, first + element, STAGES, twin);
      const auto rounded = Pack<Result, WIDTH>::rounded(results);
      store_words_if(wanted & row_ < args_.rows, y + first * (WIDTH > 1 ? 1 : args_.y.pack_stride()), rounded.words);
    }
  }

  const Arguments& args_;
  const unsigned part_, member_;
  const Index row_, end_;
  const Place<OUTER_AXES> outer_;
  Packs packs_[PACKS], steady_[TWINS];
  float totals_[TWINS * PACK_ROWS][STAGES] = {};
};

extern "C" __global__ void __launch_bounds__(THREADS) row_reduction(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  const unsigned part = HAS_PARTS ? blockIdx.x / args.part_blocks : 0;
  Member member(args, part, blockIdx.x - part * args.part_blocks);
  member.reduce();
  if constexpr (WRITES_ROWS)
    member.write_rows();
  else
    member.write_totals();
}
