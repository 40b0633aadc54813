#include "state_walk.h"

#include <algorithm>

#include "device.h"

namespace foredraft {

namespace {

class WalkBuilder {
 public:
  WalkBuilder(const Segment& segment, int first_row, StateWalk& walk)
      : segment_(segment),
        plan_(segment.state),
        first_row_(first_row),
        tree_start_(segment.tree_start()),
        first_new_node_(std::max(segment.start, tree_start_)),
        walk_(walk) {}

  void check(int slots, int log_rows) const {
    const bool has_source = plan_.source != kNoPage;
    require(has_source ? 0 <= plan_.source && plan_.source < slots : plan_.length == 0,
            "state slot out of range");
    require(0 <= plan_.length && plan_.length <= std::min(segment_.start, tree_start_),
            "a segment's state must come before its rows and its tree");
    require(int(plan_.log.size()) == log_index(segment_.end()),
            "each entry between a state and a segment, and each node, needs a log row");
    for (const int row : plan_.log) require(0 <= row && row < log_rows, "log row out of range");
    int previous = plan_.length;
    for (const auto& [length, slot] : plan_.saves) {
      require(0 <= slot && slot < slots && slot != plan_.source, "state slot out of range");
      require(previous < length && length <= tree_start_, "a state is saved out of order");
      previous = length;
    }
    for (const int parent : segment_.parents) {
      require(parent >= tree_start_ - 1, "a tree must follow the last committed entry");
    }
  }

  // Steps over the committed entries, and returns where their state is. Each step writes straight
  // to the slot that is saved next, so no state is ever copied.
  StatePlace walk_trunk() {
    StatePlace at{plan_.source == kNoPage ? StatePlace::kZeros : StatePlace::kSlot, plan_.source};
    auto save = plan_.saves.begin();
    for (int entry = plan_.length; entry < tree_start_; ++entry) {
      if (save != plan_.saves.end() && save->first <= entry) ++save;
      const StatePlace to = save == plan_.saves.end() ? StatePlace{StatePlace::kScratch}
                                                      : StatePlace{StatePlace::kSlot, save->second};
      add_step(entry, at, to);
      at = to;
    }
    return at;
  }

  // Steps over the new nodes and their ancestors, depth first.
  void walk_tree(StatePlace root) {
    children_.resize(segment_.parents.size() + 1);
    for (int entry = segment_.end() - 1; entry >= tree_start_; --entry) {
      if (entry >= first_new_node_ || !children_of(entry).empty()) {
        children_of(segment_.parents[entry - tree_start_]).push_back(entry);
      }
    }
    walk_below(tree_start_ - 1, root, 0);
  }

 private:
  // A node's last child may overwrite the scratch state `level`, which no sibling still needs. The
  // earlier children use the next one. The likeliest child is visited last, so a tree needs few
  // scratch states, and a chain needs one.
  void walk_below(int parent, StatePlace at, int level) {
    for (const int child : children_of(parent)) {
      if (children_of(child).empty()) {
        add_step(child, at, {StatePlace::kNowhere});
        continue;
      }
      const StatePlace to{StatePlace::kScratch, level + (child != children_of(parent).back())};
      walk_.scratch_states = std::max(walk_.scratch_states, to.index + 1);
      add_step(child, at, to);
      walk_below(child, to, to.index);
    }
  }

  void add_step(int entry, StatePlace from, StatePlace to) {
    const bool is_new = entry >= segment_.start, is_logged = !is_new || entry >= tree_start_;
    walk_.steps.push_back({is_new ? first_row_ + entry - segment_.start : -1,
                           is_logged ? plan_.log[log_index(entry)] : -1, from, to});
  }

  // The entry's index in the plan's log, which skips the committed entries that this pass runs.
  int log_index(int entry) const {
    return entry - plan_.length - (entry >= segment_.start ? first_new_node_ - segment_.start : 0);
  }

  std::vector<int>& children_of(int entry) { return children_[entry - tree_start_ + 1]; }

  const Segment& segment_;
  const StatePlan& plan_;
  const int first_row_, tree_start_, first_new_node_;
  StateWalk& walk_;
  std::vector<std::vector<int>> children_;
};

}  // namespace

StateWalk::StateWalk(const Segment& segment, int first_row, int slots, int log_rows) {
  WalkBuilder builder(segment, first_row, *this);
  builder.check(slots, log_rows);
  builder.walk_tree(builder.walk_trunk());
}

}  // namespace foredraft
