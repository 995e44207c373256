#pragma once
namespace opforge {
int knob(const char* name, int otherwise);
}
