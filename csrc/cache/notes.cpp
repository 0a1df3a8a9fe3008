#include "csrc/cache/notes.h"

#include "csrc/cache/store.h"

namespace fpx {
namespace {

constexpr std::string_view kText = "note";

}  // namespace

std::string read_note(const std::string& key) {
  const std::optional<Record> note = load_record(RecordKind::note, key);
  std::string text(note ? note->property(kText) : "");
  // It is quoted in messages, where it must not steer a terminal.
  for (char& c : text) c = c >= ' ' && c <= '~' ? c : '?';
  return text;
}

void write_note(const std::string& key, std::string_view text, Record subject) {
  subject.kind = RecordKind::note;
  subject.key = key;
  subject.properties.emplace(subject.properties.begin(), kText, text);
  save_record(subject);
}

bool is_verdict(const Record& record) {
  return is_failed_verdict(record) ||
         (record.kind == RecordKind::note && record.property(kText) == kPassed);
}

bool is_failed_verdict(const Record& record) {
  return record.kind == RecordKind::note && record.property(kText).starts_with(kFailed);
}

}  // namespace fpx
